//! Encrypted connections.

use testbed::{Certs, Kind, Server};

use super::support::*;

fn url(server: &Server, host: &str, options: &str) -> String {
    format!("mysqls://root@{host}:{}/turnlock?{options}", server.tls_addr().port())
}

fn trusting(certs: &Certs) -> String {
    format!("ca={}", certs.ca().display())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_server_must_have_the_right_authority_and_host_name() {
    let certs = Certs::new();
    let server = Server::builder(Kind::sql()).tls(&certs).setting("require-secure-transport", "ON").start();
    hand_over(&url(&server, "localhost", &trusting(&certs)), "a").await;

    let stranger = Certs::new();
    for (host, options) in
        [("localhost", trusting(&stranger)), ("localhost", String::new()), ("127.0.0.1", trusting(&certs))]
    {
        assert_mentions(&refusal(&url(&server, host, &options)).await, "certificate");
    }
    assert_mentions(&refusal(&server.url()).await, "TLS");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_certificate_is_shown_to_a_server_that_wants_one() {
    let certs = Certs::new();
    let server = Server::builder(Kind::sql()).tls(&certs).require_client_cert().start();
    let identity = format!("&cert={}&key={}", certs.client_cert().display(), certs.client_key().display());
    hand_over(&url(&server, "localhost", &(trusting(&certs) + &identity)), "a").await;
    assert_mentions(&refusal(&url(&server, "localhost", &trusting(&certs))).await, "Access denied");
}
