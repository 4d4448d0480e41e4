//! What goes wrong at a first start.

use std::net::TcpListener;

use crate::harness::{Server, assert_has, pti};
use crate::scoring::Desk;

/// The last line of the log.
#[track_caller]
pub fn assert_advises(outcome: Result<Server, String>, advice: &str) {
    let log = outcome.err().expect(advice);
    assert!(log.lines().last().unwrap().starts_with("error: "), "{log}");
    assert_has(log.lines().last().unwrap(), advice);
}

#[test]
fn weights_that_are_not_numbers() {
    for value in [f32::NAN, f32::INFINITY] {
        let desk = Desk::new();
        desk.copy_model().set_weight("model.connector.modality_projection.proj.weight", value);
        let outcome = Server::start(pti("serve --port 0 --model").arg(desk.path("copy")));
        assert_advises(outcome, "proj.weight`: it holds NaN or infinite values");
    }
}

#[test]
fn a_port_in_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command =
        pti(&format!("serve --model tiny --port {}", taken.local_addr().unwrap().port()));
    assert_advises(Server::start(&mut command), "choose another with --port");
}

#[test]
#[cfg(not(feature = "cuda"))]
fn cuda_in_a_build_without_it() {
    assert_advises(
        Server::start(&mut pti("serve --model tiny --port 0 --device cuda")),
        "Build it with --features cuda",
    );
}
