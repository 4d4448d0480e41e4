//! A stand-in for an outside service. It writes its own bytes, so that it can misbehave.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

pub struct Call {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
    client: TcpStream,
}

/// Returns its URL.
pub fn stand_in(answer: impl Fn(Call) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let answer = Arc::new(answer);
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || Call::read(client).map(&*answer));
        }
    });
    url
}

impl Call {
    fn read(client: TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(client);
        let mut lines = (&mut reader).lines().map_while(Result::ok);
        let first = lines.next()?;
        let (method, rest) = first.split_once(' ')?;
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let headers = HashMap::from_iter(lines.map_while(header));
        let length = headers.get("content-length").map_or(0, |text| text.parse().unwrap());
        let mut body = vec![0; length];
        reader.read_exact(&mut body).ok()?;
        let path = rest.split(' ').next()?.into();
        Some(Self { method: method.into(), path, headers, body, client: reader.into_inner() })
    }

    /// Each of `headers` is a line.
    pub fn reply(&mut self, status: u16, headers: &str, body: impl AsRef<[u8]>) {
        self.send_head(status, headers, body.as_ref().len());
        if self.method != "HEAD" {
            self.send(body.as_ref());
        }
    }

    pub fn send_head(&mut self, status: u16, headers: &str, length: usize) {
        let head = format!("HTTP/1.1 {status} X\nConnection: close\nContent-Length: {length}");
        let lines = head.lines().chain(headers.lines()).chain([""]);
        self.send(String::from_iter(lines.map(|line| format!("{line}\r\n"))).as_bytes());
    }

    pub fn send(&mut self, bytes: &[u8]) {
        let _ = self.client.write_all(bytes);
    }

    pub fn wait_for_the_client_to_leave(&mut self) {
        let _ = self.client.read(&mut [0]);
    }
}
