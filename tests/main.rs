//! The integration tests. They are one program, so that they share compiled guests and keep every core busy.

#[macro_use]
mod harness;

mod apache;
mod assertions;
mod causes;
mod checks;
mod ci;
mod cli;
mod compatibility;
mod confinement;
mod detectors;
mod direct;
mod doctor;
mod files;
mod formats;
mod gdb;
mod hosts;
mod ipc;
mod mappings;
mod overnight;
mod parallel;
mod process;
mod process_tree;
mod real_processes;
mod ring;
mod sanitizers;
mod simulation;
mod terminals;
mod timeline;
mod translator;
mod vdso;
