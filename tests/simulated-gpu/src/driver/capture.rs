//! Stream capture and graphs. A graph runs its nodes in the order in which they were captured.

use std::{
    collections::BTreeSet,
    sync::Arc,
    thread::{self, ThreadId},
};

use super::{Driver, Handle, Work};
use crate::{
    error::{Code, Result, ensure},
    settings::SETTINGS,
};

/// Which threads may not allocate or free while a capture lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct Capture {
    origin: Handle,
    thread: ThreadId,
    mode: CaptureMode,
    nodes: Vec<Work>,
    is_spoiled: bool,
}

/// The place of a stream, or an event, in a capture.
#[derive(Clone)]
pub struct Membership {
    capture: Handle,
    /// The nodes that it comes after.
    follows: BTreeSet<usize>,
}

#[derive(Clone)]
pub struct Graph {
    device: usize,
    nodes: Arc<[Work]>,
}

pub struct Executable(Graph);

impl Driver {
    pub fn begin_capture(&mut self, stream: Handle, mode: CaptureMode) -> Result {
        let (device, origin) = (self.device_of(stream)?, self.resolve(stream)?);
        ensure!(origin != self.legacy_stream(device), CaptureUnsupported, "the legacy stream cannot capture");
        ensure!(!self.is_capturing(origin)?, IllegalState, "the stream is capturing already");
        let thread = thread::current().id();
        let capture = self.captures.add(Capture { origin, thread, mode, nodes: Vec::new(), is_spoiled: false });
        self.streams.get(origin)?.membership = Some(Membership { capture, follows: BTreeSet::new() });
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let (device, stream) = (self.device_of(stream)?, self.resolve(stream)?);
        let membership = self.streams.get(stream)?.membership.clone();
        let membership = membership.ok_or_else(|| Code::IllegalState.because("the stream is not capturing"))?;
        let capture = self.captures.get(membership.capture)?;
        ensure!(capture.origin == stream, CaptureUnmatched, "the capture began in another stream");
        let may_end = capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id();
        ensure!(may_end, CaptureWrongThread, "the capture began in another thread");

        for stream in self.streams.0.values_mut() {
            stream.membership.take_if(|other| other.capture == membership.capture);
        }
        let Capture { nodes, is_spoiled, .. } = self.captures.remove(membership.capture)?;
        ensure!(!is_spoiled, CaptureInvalidated, "an earlier error spoiled the capture");
        ensure!(membership.follows.len() == nodes.len(), CaptureUnjoined, "a forked stream did not join again");
        Ok(self.graphs.add(Graph { device, nodes: nodes.into() }))
    }

    /// As `CUstreamCaptureStatus`: none, active or invalidated.
    pub fn capture_status(&mut self, stream: Handle) -> Result<u32> {
        let stream = self.resolve(stream)?;
        let Some(Membership { capture, .. }) = self.streams.get(stream)?.membership else { return Ok(0) };
        Ok(1 + u32::from(self.captures.get(capture)?.is_spoiled))
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        self.current()?;
        let graph = self.graphs.get(graph)?.clone();
        self.forbid_while_awaited(graph.device, "instantiating a graph")?;
        let handle = Handle::fresh();
        self.charge(graph.device, handle, graph.nodes.len() as u64 * SETTINGS.graph_node_charge)?;
        self.executables.0.insert(handle, Executable(graph));
        Ok(handle)
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Result {
        self.executables.remove(executable).map(|_| self.refund(executable))
    }

    /// Checks that the graph could run in the stream, and gives what would run.
    pub fn graph_work(&mut self, executable: Handle, stream: Handle) -> Result<Work> {
        let (device, stream) = (self.device_of(stream)?, self.resolve(stream)?);
        self.forbid_in_capture(stream, Code::CaptureUnsupported, "launching a graph")?;
        let graph = self.executables.get(executable)?.0.clone();
        self.check_same_device("the graph", graph.device, device)?;
        Ok(Work::Graph(graph.nodes))
    }

    /// The nodes of every graph that is alive.
    pub(super) fn captured_work(&self) -> impl Iterator<Item = &Work> {
        let graphs = self.graphs.0.values().chain(self.executables.0.values().map(|executable| &executable.0));
        graphs.flat_map(|graph| graph.nodes.iter())
    }

    pub(super) fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        Ok(self.streams.get(stream)?.membership.is_some())
    }

    pub(super) fn capture_node(&mut self, stream: Handle, work: Work) -> Result {
        let membership = self.streams.get(stream)?.membership.as_mut().ok_or(Code::IllegalState)?;
        let capture = self.captures.get(membership.capture)?;
        ensure!(!capture.is_spoiled, CaptureInvalidated, "an earlier error spoiled the capture");
        membership.follows.insert(capture.nodes.len());
        capture.nodes.push(work);
        Ok(())
    }

    /// Waiting for a captured event forks the capture into the stream, or joins a fork.
    pub(super) fn join_capture(&mut self, stream: Handle, event: Membership) -> Result {
        ensure!(self.captures.get(event.capture).is_ok(), CapturedEvent, "the event's capture has ended");
        match &mut self.streams.get(stream)?.membership {
            outside @ None => *outside = Some(event),
            Some(own) if own.capture == event.capture => own.follows.extend(event.follows),
            Some(_) => self.forbid_in_capture(stream, Code::CaptureMerge, "waiting for another capture's event")?,
        }
        Ok(())
    }

    pub(super) fn spoil(&mut self, membership: &Membership) {
        if let Ok(capture) = self.captures.get(membership.capture) {
            capture.is_spoiled = true;
        }
    }

    /// Fails, and spoils the capture, if this stream is in one.
    pub(super) fn forbid_in_capture(&mut self, stream: Handle, code: Code, deed: &str) -> Result {
        let Some(membership) = self.streams.get(stream)?.membership.clone() else { return Ok(()) };
        self.spoil(&membership);
        Err(code.because(format!("{deed} during a capture")))
    }

    /// The same, for any capture whose mode covers this thread.
    pub(super) fn forbid_during_capture(&mut self, deed: &str) -> Result {
        let covers = |capture: &&Capture| match capture.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        };
        let origin = self.captures.0.values().find(covers).map(|capture| capture.origin);
        origin.map_or(Ok(()), |origin| self.forbid_in_capture(origin, Code::CaptureUnsupported, deed))
    }
}
