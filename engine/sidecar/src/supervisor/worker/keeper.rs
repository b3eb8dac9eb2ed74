//! The sidecar's end of the socket to a keeper.

use std::sync::Arc;

use plimsoll_plan::Plan;
use plimsoll_protocol::{Exit, Failure, FromKeeper, Reason, ToKeeper, VERSION};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

use super::Launcher;
use super::group_kill::MemoryTrend;
use super::socket::{self, Reader, Writer};
use crate::replica::Replica;

pub(crate) struct Keeper {
    writer: Writer,
    /// One for each worker. It closes when the keeper goes.
    exits: mpsc::Receiver<Exit>,
    is_told_to_stop: watch::Receiver<bool>,
}

impl Keeper {
    /// Waits for the next keeper. One from another release is an error.
    pub(crate) async fn meet(launcher: &mut Launcher, replica: &Arc<Replica>) -> Result<Self, Failure> {
        loop {
            let (mut reader, writer) = socket::split(launcher.accept().await?);
            match reader.receive().await? {
                // It came and went during the download, and the socket after it is the next keeper's.
                Some(_) if reader.has_ended() => continue,
                Some(FromKeeper::Hello { version: VERSION }) => {}
                Some(FromKeeper::Hello { version }) => {
                    let problem = format!(
                        "the worker speaks protocol {version}, and the sidecar {VERSION}: run one image for both"
                    );
                    return Err(Failure::new(Reason::EngineError, problem));
                }
                _ => continue,
            }
            let ((ended, exits), (told_to_stop, is_told_to_stop)) = (mpsc::channel(1), watch::channel(false));
            tokio::spawn(listen(reader, Arc::clone(replica), ended, told_to_stop));
            return Ok(Self { writer, exits, is_told_to_stop });
        }
    }

    /// The socket of a new worker, or `None` if the keeper has gone.
    pub(crate) async fn start(&mut self, launcher: &mut Launcher) -> Result<Option<UnixStream>, Failure> {
        // Or the socket of the keeper after it would be taken for a worker's.
        if self.exits.is_closed() {
            return Ok(None);
        }
        self.writer.send(&ToKeeper::Start).await?;
        tokio::select! {
            socket = launcher.accept() => socket.map(Some),
            () = self.gone() => Ok(None),
        }
    }

    /// Has the worker killed, if it is still there.
    pub(crate) async fn end(&mut self, has_gone: bool) {
        _ = self.writer.send(&ToKeeper::End { has_gone }).await;
    }

    /// Waits until the worker has gone, so that two never hold their memory at once. `None` if the keeper went too.
    pub(crate) async fn exit(&mut self) -> Option<Exit> {
        self.exits.recv().await
    }

    /// Returns when the keeper has gone.
    pub(crate) fn gone(&self) -> impl Future<Output = ()> + use<> {
        let mut updates = self.is_told_to_stop.clone();
        async move { while updates.changed().await.is_ok() {} }
    }

    /// Returns when the keeper has had SIGTERM, and never if it goes without.
    pub(crate) fn told_to_stop(&self) -> impl Future<Output = ()> + use<> {
        let mut updates = self.is_told_to_stop.clone();
        async move {
            if updates.wait_for(|&is_told| is_told).await.is_err() {
                std::future::pending().await
            }
        }
    }

    pub(crate) async fn dismiss(mut self) {
        _ = self.writer.send(&ToKeeper::Dismiss).await;
    }
}

async fn listen(mut reader: Reader, replica: Arc<Replica>, ended: mpsc::Sender<Exit>, told: watch::Sender<bool>) {
    let mut trend = MemoryTrend::default();
    while let Ok(Some(message)) = reader.receive().await {
        match message {
            FromKeeper::Vitals(vitals) => {
                trend.observe(vitals.memory);
                replica.set_vitals(vitals);
            }
            FromKeeper::Ended(exit) => {
                trend = MemoryTrend::default();
                _ = ended.send(exit).await;
            }
            FromKeeper::ToldToStop => _ = told.send(true),
            FromKeeper::Hello { .. } => {}
        }
    }
    if replica.is_in_pod && trend.was_running_out(replica.planned(Plan::worker_bytes).unwrap_or_default()) {
        _ = ended.try_send(Exit { description: Exit::OOM_KILLED.into(), was_oom_killed: true });
    }
}
