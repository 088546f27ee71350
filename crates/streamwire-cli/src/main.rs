//! The `streamwire` command.

fn main() {}
