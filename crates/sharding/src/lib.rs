//! Slots, the plan and the handoff protocol, with no I/O.
