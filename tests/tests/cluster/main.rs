//! The operator and the engine on a real Kubernetes, driven through kubectl and helm as a user would.
//!
//! `scripts/test-cluster` starts the cluster, installs the chart, and runs these inside its network.

mod application;
mod canary;
mod chart;
mod children;
mod gateway;
mod gpu;
mod harness;
mod hub;
mod inspection;
mod install;
mod keys;
mod monitoring;
mod obstacles;
mod oom;
mod operators;
mod pins;
mod planning;
mod pressure;
mod release;
mod released;
mod resuming;
mod scaling;
mod schema;
mod serving;
mod shared_gpus;
mod stores;
mod upgrade;
