//! Tasks check the stock and then take from it, under two holds of one mutex. Any argument mends that.

use std::sync::{Arc, Mutex};

async fn order(stock: Arc<Mutex<i32>>, is_mended: bool) {
    tokio::task::yield_now().await;
    if is_mended {
        let mut left = stock.lock().unwrap();
        *left -= i32::from(*left > 0);
    } else if *stock.lock().unwrap() > 0 {
        *stock.lock().unwrap() -= 1;
    }
}

fn main() {
    let (stock, is_mended) = (Arc::new(Mutex::new(5)), std::env::args().len() > 1);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    runtime.block_on(async {
        for task in Vec::from_iter((0..8).map(|_| tokio::spawn(order(stock.clone(), is_mended)))) {
            task.await.unwrap();
        }
    });
    assert_eq!(*stock.lock().unwrap(), 0);
}
