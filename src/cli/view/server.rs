//! The HTTP server of `cclscope view`, and the checks that keep everyone but the user out.
//!
//! Other users of the machine can reach the port, and lack the token. A web page can point a name of its own at
//! 127.0.0.1, and then has the wrong Host header. No request names a file.

use super::answers::{self, Answer};
use super::follow::Followed;
use anyhow::{Context, Result};
use oxhttp::Server;
use oxhttp::model::header::{CACHE_CONTROL, CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS, X_FRAME_OPTIONS};
use oxhttp::model::{Body, Method, Request, Response, StatusCode};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

const TOKEN_BYTES: usize = 16;
const LOOPBACK_NAMES: [&str; 3] = ["127.0.0.1", "localhost", "[::1]"];
/// Questions are a few short fields.
const MOST_QUESTION_BYTES: u64 = 1 << 20;
/// Each has a thread. A browser keeps six for a server.
const MOST_CONNECTIONS: usize = 256;
/// Another program may take a free port before the server does.
const FREE_PORT_TRIES: usize = 10;

pub struct Listening {
    pub address: String,
    pub port: u16,
}

/// Port 0 stands for any free one. The server runs until the process ends.
pub fn start(followed: Arc<Followed>, wanted_port: u16) -> Result<Listening> {
    let token = random_token().context("can't read /dev/urandom")?;
    let mut outcome = listen(&followed, &token, wanted_port);
    for _ in 0..FREE_PORT_TRIES {
        if wanted_port == 0 && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
            outcome = listen(&followed, &token, wanted_port);
        }
    }
    let port = outcome.with_context(|| format!("can't listen on 127.0.0.1:{wanted_port}, so choose another --port"))?;
    Ok(Listening { address: format!("http://127.0.0.1:{port}/{token}/"), port })
}

fn random_token() -> io::Result<String> {
    let mut bytes = [0; TOKEN_BYTES];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn listen(followed: &Arc<Followed>, token: &str, mut port: u16) -> io::Result<u16> {
    if port == 0 {
        port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    }
    let followed = Arc::clone(followed);
    let token = token.to_owned();
    Server::new(move |request| respond(&followed, &token, request))
        .bind((Ipv4Addr::LOCALHOST, port))
        .with_max_concurrent_connections(MOST_CONNECTIONS)
        .spawn()?;
    Ok(port)
}

/// Any port will do, since `ssh -L` may forward another one.
fn is_loopback(host: &str) -> bool {
    let with_port = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let name = with_port.map_or(host, |(name, _)| name);
    LOOPBACK_NAMES.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// It takes as long wherever the two differ.
fn is_token(given: &str, token: &str) -> bool {
    given.len() == token.len() && given.bytes().zip(token.bytes()).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0
}

fn respond(followed: &Followed, token: &str, request: &mut Request<Body>) -> Response<Body> {
    if !request.headers().get(HOST).and_then(|host| host.to_str().ok()).is_some_and(is_loopback) {
        return refusal(StatusCode::FORBIDDEN, "This server answers only as 127.0.0.1 or localhost.".to_owned());
    }
    let path = request.uri().path().trim_start_matches('/').to_owned();
    let (given, name) = path.split_once('/').unwrap_or((&path, ""));
    if !is_token(given, token) {
        return refusal(StatusCode::FORBIDDEN, "Open the whole address that `cclscope view` printed.".to_owned());
    }
    let answer = match *request.method() {
        Method::GET if name.is_empty() => Some(Ok(answers::page(followed))),
        Method::POST => answers::to_question(followed, name, request.body_mut().take(MOST_QUESTION_BYTES)),
        _ => None,
    };
    match answer {
        Some(Ok(answer)) => response(StatusCode::OK, answer),
        Some(Err(error)) => refusal(StatusCode::BAD_REQUEST, format!("{error:#}")),
        None => refusal(StatusCode::NOT_FOUND, "This server has only the job's page.".to_owned()),
    }
}

fn refusal(status: StatusCode, text: String) -> Response<Body> {
    response(status, Answer { content_type: "text/plain; charset=utf-8", body: text.into() })
}

fn response(status: StatusCode, answer: Answer) -> Response<Body> {
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, answer.content_type)
        .header(CACHE_CONTROL, "no-store")
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(X_FRAME_OPTIONS, "DENY")
        .body(answer.body)
        .expect("the headers are valid")
}
