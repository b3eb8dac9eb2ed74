//! Opens a port, on either IP family or on both.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use rustix::net::sockopt::set_ipv6_v6only;
use tokio::net::{TcpListener, TcpSocket};

/// Connections that cannot be accepted yet wait in the kernel, up to this many.
const BACKLOG: u32 = 4096;

/// Listens with room in the kernel for a burst of connections. `::` is every address of each family that the kernel has.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    // The usual soft limit of 1,024 files is below any port's connections.
    plimsoll_host::raise_open_file_limit();
    listen_with(address, TcpSocket::new_v6)
}

fn listen_with(mut address: SocketAddr, new_v6: fn() -> io::Result<TcpSocket>) -> io::Result<TcpListener> {
    let lacks_ipv6 = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::AFNOSUPPORT);
    let socket = match address.is_ipv6().then(new_v6) {
        None => TcpSocket::new_v4()?,
        Some(Err(error)) if lacks_ipv6(&error) && address.ip() == Ipv6Addr::UNSPECIFIED => {
            address.set_ip(Ipv4Addr::UNSPECIFIED.into());
            TcpSocket::new_v4()?
        }
        Some(socket) => {
            let socket = socket?;
            // Or net.ipv6.bindv6only would decide.
            set_ipv6_v6only(&socket, false)?;
            socket
        }
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    /// What a kernel does that was started with `ipv6.disable=1`.
    fn without_ipv6() -> io::Result<TcpSocket> {
        Err(Errno::AFNOSUPPORT.into())
    }

    /// A new socket where `net.ipv6.bindv6only` is 1.
    fn only_for_ipv6() -> io::Result<TcpSocket> {
        let socket = TcpSocket::new_v6()?;
        set_ipv6_v6only(&socket, true)?;
        Ok(socket)
    }

    #[tokio::test]
    async fn every_address_includes_ipv4_whatever_the_kernel_does_about_ipv6() {
        for kernel in [TcpSocket::new_v6, only_for_ipv6, without_ipv6] {
            let listener = listen_with((Ipv6Addr::UNSPECIFIED, 0).into(), kernel).unwrap();
            TcpStream::connect((Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port())).unwrap();
        }
    }

    #[tokio::test]
    async fn a_single_ipv6_address_never_widens_to_all_of_ipv4() {
        assert!(listen_with((Ipv6Addr::LOCALHOST, 0).into(), without_ipv6).is_err());
    }
}
