//! Connections with both ends in the pod. Their bytes stay in the monitor's memory.

mod budget;
pub mod ports;
pub mod tcp;
pub mod unix;
