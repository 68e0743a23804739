//! A small HTTP server on the lab's own addresses, which can fail in the ways that real ones do.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, TcpListener},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct Request {
    pub from: IpAddr,
    /// The method, and the path with its query.
    pub line: String,
    /// Header lines, each ending in CRLF. `Content-Length` is left out.
    pub headers: String,
    pub body: String,
    /// The body as it came, for one that is not text.
    pub bytes: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    /// The last number of the caller's address, which is the same on both bridges.
    pub fn host(&self) -> u8 {
        self.from
            .to_string()
            .rsplit('.')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Status(u16, &'static str),
    /// The server waits 30 s, then closes the connection without an answer.
    Slow,
    /// 200, with no body.
    Empty,
    /// The real answer, whose second half never comes.
    Truncated,
    /// A redirect to the same path below `/elsewhere`.
    Redirect,
}

#[derive(Default)]
struct State {
    /// The fault, and a text: the fault hits each request whose line or body contains that text.
    fault: Option<(&'static str, Fault)>,
    seen: Vec<Request>,
}

#[derive(Clone)]
pub struct Mock(Arc<Mutex<State>>);

type Handler = dyn Fn(&Request) -> (u16, Vec<u8>) + Send + Sync;

impl Mock {
    pub fn start(
        port: u16,
        tls: Option<ServerConfig>,
        handler: impl Fn(&Request) -> (u16, Vec<u8>) + Send + Sync + 'static,
    ) -> Mock {
        let listener = TcpListener::bind(("0.0.0.0", port)).unwrap();
        let mock = Mock(Arc::default());
        let server = mock.clone();
        let handler: Arc<Handler> = Arc::new(handler);
        let tls = tls.map(Arc::new);
        thread::spawn(move || {
            while let Ok((stream, from)) = listener.accept() {
                let server = server.clone();
                let handler = handler.clone();
                let tls = tls.clone();
                thread::spawn(move || match tls {
                    Some(tls) => server.answer(
                        StreamOwned::new(ServerConnection::new(tls).unwrap(), stream),
                        from.ip(),
                        &*handler,
                    ),
                    None => server.answer(stream, from.ip(), &*handler),
                });
            }
        });
        mock
    }

    pub fn fail(&self, matching: &'static str, fault: Fault) {
        self.0.lock().unwrap().fault = Some((matching, fault));
    }

    pub fn mend(&self) {
        self.0.lock().unwrap().fault = None;
    }

    /// How many requests have had this text in their line or body.
    pub fn count(&self, matching: &str) -> usize {
        self.0
            .lock()
            .unwrap()
            .seen
            .iter()
            .filter(|request| request.line.contains(matching) || request.body.contains(matching))
            .count()
    }

    fn answer(&self, stream: impl Read + Write, from: IpAddr, handler: &Handler) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let lines: Vec<String> = (&mut stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let Some((line, _)) = lines.first().and_then(|line| line.rsplit_once(' ')) else {
            return Ok(());
        };
        let (length, headers): (Vec<_>, Vec<_>) = lines[1..]
            .iter()
            .partition(|header| header.to_lowercase().starts_with("content-length:"));
        let mut body = vec![
            0;
            length
                .first()
                .map_or(0, |header| header[15..].trim().parse().unwrap())
        ];
        stream.read_exact(&mut body)?;
        let headers = headers
            .iter()
            .map(|header| format!("{header}\r\n"))
            .collect();
        let request = Request {
            from,
            line: line.to_owned(),
            headers,
            body: String::from_utf8_lossy(&body).into_owned(),
            bytes: body,
        };

        let mut state = self.0.lock().unwrap();
        state.seen.push(request.clone());
        let fault = state
            .fault
            .filter(|(text, _)| request.line.contains(text) || request.body.contains(text))
            .map(|(_, fault)| fault);
        drop(state);
        let (status, body) = match fault {
            Some(Fault::Status(status, body)) => (status, body.into()),
            Some(Fault::Slow) => {
                thread::sleep(Duration::from_secs(30));
                return Ok(());
            }
            Some(Fault::Empty) => (200, Vec::new()),
            Some(Fault::Redirect) => (307, Vec::new()),
            Some(Fault::Truncated) | None => handler(&request),
        };
        let sent = if matches!(fault, Some(Fault::Truncated)) {
            &body[..body.len() / 2]
        } else {
            &body
        };
        let location = format!("/elsewhere{}", line.split(' ').nth(1).unwrap());
        write!(
            stream.get_mut(),
            "HTTP/1.1 {status} Mock\r\nConnection: close\r\nETag: \"0\"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\nLocation: {location}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        )?;
        stream
            .get_mut()
            .write_all(sent)
            .and_then(|()| stream.get_mut().flush())
    }
}
