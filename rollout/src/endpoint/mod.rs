//! An HTTP endpoint that OpenAI's clients can talk to. Agents in training and `launch serve` are its two back ends.

mod choices;
mod items;
mod long_rope;
mod refusal;
mod request;
pub mod serving;
mod translate;

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use refusal::Refusal;
pub use request::{Ask, Input, check_prompt};
use request::{Form, Route};
use serde_json::{Value, json};
use stagger_task::Chat;
use tokio::sync::mpsc::{Sender, channel, unbounded_channel};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use crate::answer::{Answer, Piece};

const MAX_REQUEST_BYTES: usize = 8 << 20;
const MAX_REQUEST_BYTES_WITH_IMAGES: usize = 64 << 20;

/// The ids that the model was given, and what it answered.
pub struct Answered {
    pub prompt: Vec<u32>,
    pub answers: Vec<Answer>,
}

impl Answered {
    fn sampled_tokens(&self) -> usize {
        self.answers.iter().map(|answer| answer.reply.tokens.len()).sum()
    }
}

/// Gives answers a route's form: whole, or as the events of a stream.
trait Writer: Send {
    fn whole(&mut self, answered: &Answered) -> Value;

    fn events_of(&mut self, piece: Piece) -> Vec<Value>;

    /// What was held back, the tool calls, and how it ended.
    fn last_events(&mut self, answered: &Answered) -> Vec<Value>;
}

fn writer<B: Backend>(form: Form, backend: &B) -> Box<dyn Writer + '_> {
    match form.route {
        Route::Responses => Box::new(items::Items::new(form, backend.model())),
        _ => Box::new(choices::Choices::new(form, &backend.chat().tokenizer, backend.model())),
    }
}

/// A new id with this prefix, and the time in seconds.
fn stamp(prefix: &str) -> (String, u64) {
    static ANSWERS: AtomicU64 = AtomicU64::new(0);
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    (format!("{prefix}{created:x}-{}", ANSWERS.fetch_add(1, Ordering::Relaxed)), created)
}

pub trait Backend: Send + Sync + 'static {
    type Caller: Send;

    /// Whether a streamed answer is sampled to its end even if its client leaves, having read enough.
    const FINISHES_STREAMS: bool;

    fn chat(&self) -> &Chat;

    fn model(&self) -> &str;

    /// Whose key this is.
    fn caller(&self, key: &str) -> Option<Self::Caller>;

    /// The most tokens in a prompt and its answer, if clients are to be told.
    fn longest(&self) -> Option<usize>;

    /// The future is dropped if the client hangs up.
    fn answer(&self, caller: Self::Caller, ask: Ask) -> impl Future<Output = Result<Answered, Refusal>> + Send;
}

/// Serves on the current runtime, for as long as that lives.
pub fn spawn<B: Backend>(listener: TcpListener, backend: Arc<B>) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| drop(socket.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, router(backend)).into_future());
    Ok(())
}

fn router<B: Backend>(backend: Arc<B>) -> Router {
    Router::new().fallback(handle::<B>).with_state(backend)
}

/// The usual limit of 256 or 1,024 open files is too few for hundreds of episodes. Workers inherit the new one.
pub fn allow_many_connections() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(10_240)), hard);
    }
}

async fn handle<B: Backend>(State(backend): State<Arc<B>>, request: Request) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let key = head.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let caller = key.and_then(|key| backend.caller(key.trim()));
    let caller =
        caller.ok_or(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is not known here"))?;
    let route = match (head.method, head.uri.path()) {
        (Method::POST, "/v1/chat/completions") => Route::Chat,
        (Method::POST, "/v1/responses") => Route::Responses,
        (Method::POST, "/v1/completions") => Route::Completion,
        (Method::POST, "/inference/v1/generate") => Route::Tokens,
        (Method::GET, "/v1/models") => {
            let model = json!({
                "id": backend.model(), "object": "model", "created": 0, "owned_by": "stagger",
                "max_model_len": backend.longest(),
            });
            return Ok(json_response(&json!({"object": "list", "data": [model]})));
        }
        _ => {
            let known = "this serves POST /v1/chat/completions, /v1/responses, /v1/completions and /inference/v1/generate, \
                         and GET /v1/models";
            return Err(Refusal::new(StatusCode::NOT_FOUND, "unknown_url", known));
        }
    };
    let limit = if backend.chat().tokenizer.sees() { MAX_REQUEST_BYTES_WITH_IMAGES } else { MAX_REQUEST_BYTES };
    let (body, reader) = (read_body(body, limit).await?, backend.clone());
    // An image takes long to decode.
    let read = tokio::task::spawn_blocking(move || request::read(&body, route, &reader.chat().tokenizer)).await;
    let (ask, form) = read.map_err(|_| Refusal::invalid("the request cannot be read"))??;
    if !form.streams {
        let answered = backend.answer(caller, ask).await?;
        return Ok(json_response(&writer(form, &*backend).whole(&answered)));
    }
    // A chunk is far larger than its token, so it is made only when the client is ready for it.
    let (sender, mut events) = channel(1);
    tokio::spawn(stream(backend, caller, ask, form, sender));
    // A request that is refused before its first token gets the status that says so.
    let first = events.recv().await.transpose()?;
    let chunks = tokio_stream::iter(first.map(Ok)).chain(ReceiverStream::new(events));
    let line = move |event: Result<Value, Refusal>| match route {
        Route::Responses => {
            let event = event.unwrap_or_else(|refusal| items::failure(&refusal));
            format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
        }
        _ => format!("data: {}\n\n", event.unwrap_or_else(|refusal| refusal.body())),
    };
    let end = tokio_stream::iter((route != Route::Responses).then(|| "data: [DONE]\n\n".to_owned()));
    let lines = chunks.map(line).chain(end).map(Ok::<_, Infallible>);
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    Ok((headers, Body::from_stream(lines)).into_response())
}

/// Reads on past the limit for a while, since a client that is cut off while it writes never sees the refusal.
async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>, Refusal> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    while let Some(chunk) = chunks.next().await.filter(|_| length <= 8 * limit) {
        let chunk = chunk.map_err(Refusal::invalid)?;
        length += chunk.len();
        bytes.extend_from_slice(if length <= limit { &chunk } else { &[] });
    }
    if length > limit {
        let message = format!("the request has over {limit} bytes, which is the limit");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    Ok(bytes)
}

async fn stream<B: Backend>(
    backend: Arc<B>,
    caller: B::Caller,
    mut ask: Ask,
    form: Form,
    events: Sender<Result<Value, Refusal>>,
) {
    let (listener, tokens) = unbounded_channel();
    ask.reading.listener = Some(listener);
    let mut writer = writer(form, &*backend);
    let send_all = async {
        let mut tokens = tokens;
        while let Some(piece) = tokens.recv().await {
            for event in writer.events_of(piece) {
                let _ = events.send(Ok(event)).await;
            }
        }
    };
    // The back end learns that its client has left when the listener closes.
    let forward = async {
        tokio::select! { () = send_all => {}, () = events.closed() => {} }
    };
    let answered = tokio::select! {
        (answered, ()) = async { tokio::join!(backend.answer(caller, ask), forward) } => answered,
        () = events.closed(), if !B::FINISHES_STREAMS => return,
    };
    let last: Vec<_> = match answered {
        Ok(answered) => writer.last_events(&answered).into_iter().map(Ok).collect(),
        Err(refusal) => vec![Err(refusal)],
    };
    for event in last {
        let _ = events.send(event).await;
    }
}

fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
