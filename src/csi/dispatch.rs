//! Runs one call: on a thread of its own, with a deadline and a log line.

use std::{sync::Arc, time::Instant};

use tokio::{
    sync::{RwLock, mpsc, oneshot},
    task::spawn_blocking,
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Response, Status};

use crate::runtime::{Call, DEADLINE, Error, Kind, Result, error, metrics, one_line};

pub type Reply<T> = std::result::Result<Response<T>, Status>;
pub type Stream<T> = ReceiverStream<std::result::Result<T, Status>>;

#[derive(Clone, Default)]
pub struct Dispatcher {
    /// Each operation holds it for reading until it ends, even after its caller has left.
    running: Arc<RwLock<()>>,
}

/// Logs a call when its handler ends, which is also how a caller's leaving shows.
struct Entry {
    method: &'static str,
    volume: String,
    call: Arc<Call>,
    started: Instant,
    outcome: Option<std::result::Result<(), Status>>,
}

impl Dispatcher {
    pub async fn run<T: Send + 'static>(
        &self,
        method: &'static str,
        volume: &str,
        operation: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let call = Call::new(method);
        metrics::call_began(&call);
        let volume = one_line(&volume.chars().take(256).collect::<String>());
        let mut entry = Entry { method, volume, call: call.clone(), started: Instant::now(), outcome: None };
        let running = self.running.clone().read_owned().await;
        let (worker, volume, (sender, receiver)) = (call.clone(), entry.volume.clone(), oneshot::channel());
        spawn_blocking(move || {
            let _running = running;
            // Nobody waits for it, so only the log can tell how it went.
            match sender.send(worker.run(operation)) {
                Ok(()) => {}
                Err(Ok(_)) => tracing::info!(volume, "{method} ended late"),
                Err(Err(error)) => tracing::warn!(volume, error = one_line(&error.message), "{method} ended late"),
            }
        });
        let outcome = timeout(DEADLINE, receiver).await;
        let result = match outcome {
            Ok(received) => received.unwrap_or_else(|_| Err(panicked(method))),
            Err(_) => Err(spawn_blocking(move || call.overdue()).await.unwrap_or_else(|_| panicked(method))),
        };
        let reply = result.map(Response::new).map_err(status);
        entry.outcome = Some(reply.as_ref().map(drop).map_err(Status::clone));
        reply
    }

    pub async fn until_idle(&self) {
        drop(self.running.write().await);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.call.abandon();
        let (method, volume) = (self.method, self.volume.as_str());
        let duration_ms = u64::try_from(self.started.elapsed().as_millis()).unwrap_or(u64::MAX);
        let outcome = self
            .outcome
            .take()
            .unwrap_or_else(|| Err(Status::cancelled("the caller left; work that had begun goes on")));
        let code = format!("{:?}", outcome.as_ref().map_or_else(Status::code, |()| Code::Ok));
        metrics::call_answered(method, &code, self.started.elapsed());
        match outcome {
            Ok(()) => tracing::info!(volume, code, duration_ms, "{method}"),
            Err(status) => tracing::warn!(volume, code, duration_ms, error = status.message(), "{method}"),
        }
    }
}

fn panicked(method: &str) -> Error {
    error!(Internal, "{method} hit a bug in rbd-csi. The plugin's log has the details; please report them.")
}

/// For work that only reads. It has no deadline, and ends when its caller leaves.
pub fn stream<T: Send + 'static>(
    method: &'static str,
    produce: impl FnOnce(&dyn Fn(T) -> Result<()>) -> Result<()> + Send + 'static,
) -> Response<Stream<T>> {
    let (call, (sender, receiver)) = (Call::new(method), mpsc::channel(4));
    let (worker, outlet) = (call.clone(), sender.clone());
    let send = move |message| outlet.blocking_send(Ok(message)).map_err(|_| error!(Busy, "the caller has left"));
    let work = spawn_blocking(move || worker.run(|| produce(&send)));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => call.abandon(),
            ended = work => if let Err(error) = ended.map_err(|_| panicked(method)).flatten() {
                tracing::warn!(error = one_line(&error.message), "{method} ended early");
                let _ = sender.send(Err(status(error))).await;
            }
        }
    });
    Response::new(ReceiverStream::new(receiver))
}

/// Answers a call that needs no work. Orchestrators poll these, so they are logged only at debug level.
pub fn answer<T>(method: &'static str, reply: T) -> Reply<T> {
    tracing::debug!(code = "Ok", duration_ms = 0, "{method}");
    Ok(Response::new(reply))
}

fn status(error: Error) -> Status {
    let code = match error.kind {
        Kind::Invalid => Code::InvalidArgument,
        Kind::NotFound => Code::NotFound,
        Kind::Exists => Code::AlreadyExists,
        Kind::OutOfRange => Code::OutOfRange,
        Kind::Exhausted => Code::ResourceExhausted,
        Kind::Unauthenticated => Code::Unauthenticated,
        Kind::Denied => Code::PermissionDenied,
        Kind::Precondition | Kind::Held => Code::FailedPrecondition,
        Kind::Busy | Kind::BadToken => Code::Aborted,
        Kind::Unavailable => Code::Unavailable,
        Kind::StillRunning => Code::DeadlineExceeded,
        Kind::Internal => Code::Internal,
    };
    Status::new(code, one_line(&error.message))
}
