//! An HTTP proxy before the real gateway, with the faults that proxies have.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use super::{MONITOR, iscsi::API};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    DropsBody,
    Delays(Duration),
    /// Answers 504, and delivers the request this much later.
    GivesUp(Duration),
    /// Answers 200, and delivers nothing.
    Swallows,
}

#[derive(Default)]
struct Shared {
    next: Option<(&'static str, Fault)>,
    changes: Vec<String>,
}

pub struct Proxy {
    pub address: String,
    shared: Arc<Mutex<Shared>>,
}

impl Proxy {
    pub fn start() -> Self {
        let listener = TcpListener::bind((MONITOR, 0)).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), shared: Arc::default() };
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || relay(client, &shared));
            }
        });
        proxy
    }

    /// For the next request whose first line starts so.
    pub fn once(&self, start: &'static str, fault: Fault) {
        self.shared.lock().unwrap().next = Some((start, fault));
    }

    pub fn has_struck(&self) -> bool {
        self.shared.lock().unwrap().next.is_none()
    }

    /// The requests that have reached the gateway and start so.
    pub fn count(&self, start: &str) -> usize {
        self.shared.lock().unwrap().changes.iter().filter(|line| line.starts_with(start)).count()
    }
}

fn relay(mut client: TcpStream, shared: &Mutex<Shared>) -> io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let mut head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().position(|line| line.starts_with("content-length: ")).map(|index| head.remove(index));
    let mut body = vec![0; length.map_or(0, |line| line[16..].parse().unwrap())];
    reader.read_exact(&mut body)?;
    let Some(first) = head.first() else { return Ok(()) };

    let fault = shared.lock().unwrap().next.take_if(|(start, _)| first.starts_with(*start));
    let mut answer = |status: u16| write!(client, "HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n");
    match fault.map(|(_, fault)| fault) {
        Some(Fault::DropsBody) => body.clear(),
        Some(Fault::Delays(time)) => thread::sleep(time),
        Some(Fault::GivesUp(time)) => answer(504).map(|()| thread::sleep(time))?,
        Some(Fault::Swallows) => return answer(200),
        None => {}
    }
    shared.lock().unwrap().changes.push(first.clone());
    let mut gateway = TcpStream::connect(API)?;
    write!(gateway, "{}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", head.join("\r\n"), body.len())?;
    gateway.write_all(&body)?;
    io::copy(&mut gateway, &mut client).map(drop)
}
