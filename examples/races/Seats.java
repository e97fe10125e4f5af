// Threads see that a seat is free and then take it, in two synchronized calls. Any argument mends that.
public class Seats {
    private int free = 5;

    synchronized boolean hasFree() { return free > 0; }

    synchronized void take() { free--; }

    void book() { if (hasFree()) take(); }

    synchronized void bookAtOnce() { book(); }

    public static void main(String[] words) throws InterruptedException {
        Seats seats = new Seats();
        Thread[] threads = new Thread[4];
        for (int index = 0; index < threads.length; index++) {
            threads[index] = new Thread() {
                @Override public void run() {
                    for (int round = 0; round < 2; round++) {
                        if (words.length > 0) seats.bookAtOnce(); else seats.book();
                    }
                }
            };
        }
        for (Thread thread : threads) thread.start();
        for (Thread thread : threads) thread.join();
        if (seats.free != 0) throw new AssertionError(seats.free + " seats are free");
    }
}
