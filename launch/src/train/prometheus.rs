//! Serves this process's metrics to Prometheus.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use axum::http::{HeaderMap, StatusCode, header};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::json;
use stagger_common::config::{Prometheus, Tls};
use stagger_common::files::write_json;
use subtle::ConstantTimeEq;

use super::access;
use crate::http::{self, Socket};

const SETTING: &str = "prometheus.address";

/// Whether other hosts can reach it. It then takes TLS, and asks for a token.
pub fn is_public(settings: &Prometheus) -> bool {
    settings.address.parse::<SocketAddr>().is_ok_and(|address| !address.ip().to_canonical().is_loopback())
}

pub fn check(settings: &Prometheus, tls: &Tls) -> Result<()> {
    settings.address.parse().map_or(Ok(()), |address| http::check(address, tls, SETTING))
}

/// `offset` is the process's place on its host. In `run`, it leaves its address for Prometheus's file discovery.
pub fn serve(
    settings: &Prometheus,
    tls: &Tls,
    role: &str,
    rank: usize,
    offset: usize,
    run: Option<&Path>,
) -> Result<()> {
    let Ok(mut address) = settings.address.parse::<SocketAddr>() else { return Ok(()) };
    if address.port() > 0 {
        address.set_port(address.port().saturating_add(offset as u16));
    }
    // The run's own token would let whoever scrapes fetch the weights too.
    let read_token = || access::token(&access::token_file(Some(&access::usual_file("metrics-token")?))?);
    let bearer = is_public(settings).then(read_token).transpose()?.map(|token| format!("Bearer {token}"));
    let plain = Tls::default();
    let socket = Socket::bind(address, if bearer.is_some() { tls } else { &plain }, SETTING)?;
    let (address, scheme) = (socket.address, socket.scheme());
    let labelled = PrometheusBuilder::new().add_global_label("role", role).add_global_label("rank", rank.to_string());
    let recorder = labelled.install_recorder()?;
    let page = move |headers: HeaderMap| {
        let given = headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let is_known = bearer.as_ref().is_none_or(|bearer| bearer.as_bytes().ct_eq(given).into());
        std::future::ready(is_known.then(|| recorder.render()).ok_or(StatusCode::UNAUTHORIZED))
    };
    // It serves for as long as the process lives.
    std::mem::forget(socket.serve(axum::Router::new().route("/metrics", axum::routing::get(page)), 1)?);

    tracing::info!("metrics at {scheme}://{address}/metrics");
    let Some(folder) = run.map(|run| run.join("prometheus")) else { return Ok(()) };
    let host = sysinfo::System::host_name().filter(|_| address.ip().is_unspecified());
    let target = host.map_or(address.to_string(), |host| format!("{host}:{}", address.port()));
    std::fs::create_dir_all(&folder)?;
    let group = json!({"targets": [target], "labels": {"__scheme__": scheme}});
    write_json(&folder.join(format!("{role}-{rank}.json")), &json!([group]))
}
