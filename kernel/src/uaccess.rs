//! Copying to and from guest memory. A bad pointer is `EFAULT`.

use hindsight_vmm::{Access, PAGE_SIZE, UserAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::user::{PATH_MAX, UserPtr};

impl Task<'_> {
    pub fn read_into(&mut self, addr: UserAddr, buf: &mut [u8]) -> SysResult<()> {
        let got = self.kernel.machine.read(self.space, addr, buf)?;
        if got == buf.len() { Ok(()) } else { Err(Errno::EFAULT.into()) }
    }

    /// The caller bounds `len`.
    pub fn read_bytes(&mut self, addr: UserAddr, len: usize) -> SysResult<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(addr, &mut bytes)?;
        Ok(bytes)
    }

    pub fn write_bytes(&mut self, addr: UserAddr, bytes: &[u8]) -> SysResult<()> {
        let put = self.kernel.machine.write(self.space, addr, bytes)?;
        if put == bytes.len() { Ok(()) } else { Err(Errno::EFAULT.into()) }
    }

    pub fn read<T: FromBytes + IntoBytes>(&mut self, from: UserPtr<T>) -> SysResult<T> {
        let mut value = T::new_zeroed();
        self.read_into(from.addr(), value.as_mut_bytes())?;
        Ok(value)
    }

    /// As [`Self::read`], but a null pointer gives `None`.
    pub fn read_optional<T: FromBytes + IntoBytes>(
        &mut self,
        from: UserPtr<T>,
    ) -> SysResult<Option<T>> {
        if from.is_null() { Ok(None) } else { self.read(from).map(Some) }
    }

    /// The caller bounds `count`.
    pub fn read_array<T: FromBytes + IntoBytes>(
        &mut self,
        from: UserPtr<T>,
        count: usize,
    ) -> SysResult<Vec<T>> {
        let mut values: Vec<T> = std::iter::repeat_with(T::new_zeroed).take(count).collect();
        self.read_into(from.addr(), values.as_mut_bytes())?;
        Ok(values)
    }

    pub fn write<T: IntoBytes + Immutable>(&mut self, to: UserPtr<T>, value: &T) -> SysResult<()> {
        self.write_bytes(to.addr(), value.as_bytes())
    }

    /// As [`Self::write`], but a null pointer means that the guest does not want the value.
    pub fn write_optional<T: IntoBytes + Immutable>(
        &mut self,
        to: UserPtr<T>,
        value: &T,
    ) -> SysResult<()> {
        if to.is_null() { Ok(()) } else { self.write(to, value) }
    }

    /// How many of the `len` bytes from `addr` the protections let the guest access.
    pub fn accessible(&self, addr: UserAddr, len: u64, access: Access) -> SysResult<u64> {
        Ok(self.regions()?.accessible(addr, len, access))
    }

    /// The bytes before the first NUL, or the first `limit` bytes if there is none among them.
    pub fn read_string(&mut self, addr: UserAddr, limit: usize) -> SysResult<Vec<u8>> {
        let mut text = Vec::new();
        let mut chunk = [0; 256];
        while text.len() < limit {
            let at = addr.checked_add(text.len() as u64).ok_or(Errno::EFAULT)?;
            let in_page = usize::try_from(PAGE_SIZE - at.0 % PAGE_SIZE).unwrap_or(usize::MAX);
            let len = in_page.min(limit - text.len()).min(chunk.len());
            self.read_into(at, &mut chunk[..len])?;
            let end = chunk[..len].iter().position(|&byte| byte == 0);
            text.extend_from_slice(&chunk[..end.unwrap_or(len)]);
            if end.is_some() {
                break;
            }
        }
        Ok(text)
    }

    /// Reads a path, which may be empty, and keeps it in the log for `hindsight dump`.
    pub fn read_path(&mut self, addr: UserAddr) -> SysResult<Vec<u8>> {
        let path = self.read_string(addr, PATH_MAX)?;
        if path.len() == PATH_MAX {
            return Err(Errno::ENAMETOOLONG.into());
        }
        self.kernel.machine.note_text(addr, &path)?;
        Ok(path)
    }
}
