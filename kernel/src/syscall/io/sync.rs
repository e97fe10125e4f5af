//! Making files durable, and advice about their use.

use crate::error::SysResult;
use crate::task::Task;
use crate::world::CacheOp;

syscalls! {
    sync => sys_sync, class(SyncsFileSystem), host(of(&[]));
    syncfs => sys_syncfs, class(SyncsFileSystem), host(of(&[Fd]).waiting(Often));
    fsync => sys_fsync, class(SyncsFile), host(of(&[Fd]).waiting(Often));
    fdatasync => sys_fdatasync, class(SyncsFile), host(of(&[Fd]).waiting(Often));
    sync_file_range => sys_sync_file_range, host(of(&[Fd]).waiting(Often));
    fadvise64 => sys_fadvise64, host(of(&[Fd]));
    readahead => sys_readahead, host(of(&[Fd]));
}

fn cache_op(task: &Task, fd: i32, what: CacheOp) -> SysResult {
    task.world().cache_op(task.file(fd)?.handle(), what)?;
    Ok(0)
}

fn sys_sync(task: &mut Task) -> SysResult {
    task.model()?.sync_all();
    Ok(0)
}

fn sys_syncfs(task: &mut Task, fd: i32) -> SysResult {
    cache_op(task, fd, CacheOp::SyncFileSystem)
}

fn sys_fsync(task: &mut Task, fd: i32) -> SysResult {
    cache_op(task, fd, CacheOp::Sync)
}

fn sys_fdatasync(task: &mut Task, fd: i32) -> SysResult {
    cache_op(task, fd, CacheOp::SyncData)
}

fn sys_sync_file_range(task: &mut Task, fd: i32, offset: i64, len: i64, flags: u32) -> SysResult {
    cache_op(task, fd, CacheOp::SyncRange { offset, len, flags })
}

fn sys_fadvise64(task: &mut Task, fd: i32, offset: i64, len: i64, advice: i32) -> SysResult {
    cache_op(task, fd, CacheOp::Advise { offset, len, advice })
}

fn sys_readahead(task: &mut Task, fd: i32, offset: i64, len: u64) -> SysResult {
    cache_op(task, fd, CacheOp::ReadAhead { offset, len })
}
