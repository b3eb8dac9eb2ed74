//! A TCP proxy that counts what a store sends, and breaks off.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;

/// The way to a store.
pub struct Link {
    /// Where clients connect.
    pub address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    sent: AtomicU64,
    /// After how many bytes it breaks, and whether it stays broken.
    fault: Mutex<Option<(u64, bool)>>,
}

impl Link {
    pub(super) fn new(host: IpAddr, store: SocketAddr) -> Self {
        let (listener, state) = (TcpListener::bind((host, 0)).unwrap(), Arc::<State>::default());
        let link = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || state.relay(&client, &TcpStream::connect(store)?));
            }
        });
        link
    }

    /// Breaks one connection, once the store has sent so many more bytes.
    pub fn cut_after(&self, bytes: u64) {
        self.break_after(bytes, false);
    }

    /// The same for every connection, until it is mended.
    pub fn go_down_after(&self, bytes: u64) {
        self.break_after(bytes, true);
    }

    fn break_after(&self, bytes: u64, stays: bool) {
        *self.state.fault.lock().unwrap() = Some((self.sent() + bytes, stays));
    }

    /// Returns whether it had yet to break, or was still down.
    pub fn mend(&self) -> bool {
        self.state.fault.lock().unwrap().take().is_some()
    }

    /// The bytes that have reached clients.
    pub fn sent(&self) -> u64 {
        self.state.sent.load(SeqCst)
    }
}

impl State {
    fn relay(&self, mut client: &TcpStream, mut store: &TcpStream) -> io::Result<()> {
        thread::scope(|scope| {
            scope.spawn(move || (io::copy(&mut client, &mut store), store.shutdown(Shutdown::Both)));
            let mut buffer = vec![0; 16 << 10];
            while let Ok(count @ 1..) = store.read(&mut buffer) {
                if self.breaks(count as u64) || client.write_all(&buffer[..count]).is_err() {
                    break;
                }
                self.sent.fetch_add(count as u64, SeqCst);
            }
            client.shutdown(Shutdown::Both)
        })
    }

    fn breaks(&self, count: u64) -> bool {
        let mut fault = self.fault.lock().unwrap();
        let breaks = fault.is_some_and(|(after, _)| self.sent.load(SeqCst) + count > after);
        fault.take_if(|(_, stays)| breaks && !*stays);
        breaks
    }
}
