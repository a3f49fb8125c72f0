//! Tests of the stack from outside: scripts of segments, a simulated network, and mangled frames.

mod closing;
mod cost;
mod datagrams;
mod discovery;
mod ecn;
mod fuzz;
mod hosts;
mod network;
mod opening;
mod promises;
mod receiving;
mod routes;
mod script;
mod sending;
mod simulation;
