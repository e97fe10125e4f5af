//! Sound work for rayon or tokio, as the first argument says, of the size that the second does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rayon::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};

fn with_rayon(size: u64) -> usize {
    let mut words: Vec<String> =
        (0..size).into_par_iter().map(|it| (it * 7919 % 10_007).to_string()).collect();
    words.par_sort();
    let lengths: HashMap<&String, usize> = words.par_iter().map(|it| (it, it.len())).collect();
    lengths.values().sum()
}

async fn with_tokio(size: u64) -> std::io::Result<usize> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, seen) = (listener.local_addr()?, Arc::new(Mutex::new(Vec::new())));
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut from, mut to) = stream.split();
                tokio::io::copy(&mut from, &mut to).await
            });
        }
    });
    let (sender, mut receiver) = mpsc::channel(4);
    for client in 0..8 {
        let (sender, seen) = (sender.clone(), seen.clone());
        let mut stream = TcpStream::connect(address).await?;
        tokio::spawn(async move {
            for number in 0..size {
                stream.write_u64(number).await.expect("the server takes it");
                let echo = stream.read_u64().await.expect("the server sends it back");
                seen.lock().await.push(echo);
                sender.send(format!("{client} {echo}")).await.expect("main is waiting");
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        });
    }
    drop(sender);
    let mut total = tokio::task::spawn_blocking(|| 1).await?;
    while let Some(line) = receiver.recv().await {
        total += line.len();
    }
    Ok(total + seen.lock().await.len())
}

fn main() -> std::io::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let size = arguments[2].parse().expect("a size");
    let result = match arguments[1].as_str() {
        "rayon" => with_rayon(size),
        _ => tokio::runtime::Runtime::new()?.block_on(with_tokio(size))?,
    };
    println!("{result}");
    Ok(())
}
