//! Starts the first worker during the download. It plans, allocates and tunes meanwhile, and loads each shard as it comes.
//!
//! Nobody listens to it until the download is over. From then on it is a worker like any other.

use std::path::PathBuf;
use std::sync::Arc;

use plimsoll_protocol::LoadConfig;
use tokio::sync::watch;

use super::worker::{Keeper, Launcher, Worker};
use crate::replica::Replica;

/// Returns once the download has dropped the sender of `loadable`, or with nothing if no worker is loading.
pub(super) async fn start(
    launcher: &mut Launcher,
    replica: &Arc<Replica>,
    (load_config, steps_asked): (LoadConfig, u32),
    mut loadable: watch::Receiver<Option<PathBuf>>,
) -> Option<(Keeper, Worker)> {
    let folder = loadable.wait_for(Option::is_some).await.ok()?.clone()?;
    // What goes wrong here does so again after the download, and is reported then.
    let mut keeper = Keeper::meet(launcher, replica).await.ok()?;
    let socket = keeper.start(launcher).await.ok()??;
    let worker =
        Worker::load(socket, LoadConfig { folder, is_downloading: true, ..load_config }, steps_asked).await.ok()?;
    tracing::info!("loading the model as it is downloaded");
    tokio::select! {
        _ = loadable.changed() => Some((keeper, worker)),
        () = keeper.told_to_stop() => {
            keeper.dismiss().await;
            None
        }
    }
}
