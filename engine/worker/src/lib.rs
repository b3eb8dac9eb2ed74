//! The half of a model pod that holds the weights and runs the steps. Token ids in, token ids out.

mod adapters;
mod connection;
mod device;
mod kept;
mod op_count;
mod start;

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

pub use device::{card_to_plan_for, choose_card};
use plimsoll_model::Model;
use plimsoll_plan::Plan;
use plimsoll_protocol::{Failure, LoadConfig, Reason, ToSidecar, ToWorker};
use plimsoll_scheduler::Backend;
pub use start::plan_within;

use crate::connection::Connection;
use crate::start::Engine;

/// How often an idle worker shows that it is alive, and any worker looks at its device's memory.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// A back end that is ready for steps.
pub struct Loaded {
    /// The plan that it keeps to.
    pub plan: Plan,
    /// The model that it runs.
    pub model: Model,
    /// The back end.
    pub backend: Box<dyn Backend>,
}

/// Loads the model that the sidecar names, and serves it. It ends the process when the sidecar closes the socket.
pub fn run(socket: UnixStream) -> Failure {
    attend(socket, Engine::start)
}

/// The same, with a back end of the caller's own.
pub fn run_with(socket: UnixStream, load: impl FnOnce(&LoadConfig) -> Result<Loaded, Failure>) -> Failure {
    attend(socket, |load_config, sidecar| {
        let loaded = load(load_config)?;
        sidecar.send(&ToSidecar::Planned(loaded.plan.clone().into()))?;
        Engine::around(loaded, load_config, sidecar)
    })
}

fn attend(socket: UnixStream, start: impl FnOnce(&LoadConfig, &Connection) -> Result<Engine, Failure>) -> Failure {
    // A worker that is stopped or stuck would not see the socket close, and would hold its memory for ever.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let sidecar = match Connection::open(socket) {
        Ok(sidecar) => sidecar,
        Err(failure) => return failure,
    };
    let Err(failure) = match sidecar.receive(Duration::MAX).next() {
        Some(ToWorker::Load(load_config)) => start(&load_config, &sidecar).and_then(|engine| serve(engine, &sidecar)),
        _ => Err(out_of_turn()),
    };
    // If the sidecar is gone too, the caller's log is all that is left.
    _ = sidecar.send(&ToSidecar::Failed(failure.clone()));
    failure
}

fn out_of_turn() -> Failure {
    Failure::new(Reason::EngineError, "the sidecar must send Load first, and only once")
}

fn serve(engine: Engine, sidecar: &Connection) -> Result<Infallible, Failure> {
    let Engine { mut scheduler, mut backend, mut adapters, sizes, grammar_deaths } = engine;
    let (mut patience, mut must_shed, mut device_seen) = (Duration::ZERO, false, Instant::now());
    let mut cancelled = Vec::new();
    loop {
        for message in sidecar.receive(patience) {
            match message {
                ToWorker::Submit(id, generation) => {
                    // The sidecar may have given it the room of one that it cancelled.
                    scheduler.cancel_all(&mut cancelled);
                    scheduler.submit(id, generation);
                }
                ToWorker::Cancel(id) => cancelled.push(id),
                ToWorker::Shed => must_shed = true,
                ToWorker::Load(_) | ToWorker::GiveUp => return Err(out_of_turn()),
            }
        }
        scheduler.cancel_all(&mut cancelled);
        if scheduler.is_idle() && std::mem::take(&mut must_shed) {
            scheduler.shed_cache(backend.as_mut());
        }

        let next = scheduler.prepare().map(|step| sizes.op_count(step));
        grammar_deaths.take().try_for_each(|cause| sidecar.send(&ToSidecar::GrammarDied(cause.name().into())))?;
        sidecar.send(&ToSidecar::Stepped { events: scheduler.take_events(), load: scheduler.load(), next })?;
        if next.is_some() {
            scheduler.run(backend.as_mut())?;
        }
        adapters.advance(&mut scheduler, backend.as_mut())?;
        patience = if next.is_some() { Duration::ZERO } else { HEARTBEAT };

        if device_seen.elapsed() >= HEARTBEAT {
            device_seen = Instant::now();
            backend.free_device_memory()?.map(|free| sidecar.send(&ToSidecar::DeviceFree(free))).transpose()?;
        }
    }
}
