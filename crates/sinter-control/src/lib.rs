//! The messages between supervisor, stand-ins and monitor.

#![no_std]
