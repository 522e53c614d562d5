//! Serves this process's metrics to Prometheus.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::json;
use stagger_common::config::Prometheus;
use stagger_common::files::write_json;

/// `offset` is the process's place on its host. In `run`, it leaves its address for Prometheus's file discovery.
pub fn serve(settings: &Prometheus, role: &str, rank: usize, offset: usize, run: Option<&Path>) -> Result<()> {
    let Ok(mut address) = settings.address.parse::<SocketAddr>() else { return Ok(()) };
    if address.port() > 0 {
        address.set_port(address.port().saturating_add(offset as u16));
    }
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics on {address}; change `prometheus.address`"))?;
    let address = listener.local_addr()?;
    listener.set_nonblocking(true)?;
    let labelled = PrometheusBuilder::new().add_global_label("role", role).add_global_label("rank", rank.to_string());
    let recorder = labelled.install_recorder()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let page = axum::Router::new().route("/metrics", axum::routing::get(async move || recorder.render()));
    std::thread::spawn(move || {
        runtime.block_on(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, page).await })
    });

    tracing::info!("metrics at http://{address}/metrics");
    let Some(folder) = run.map(|run| run.join("prometheus")) else { return Ok(()) };
    let host = sysinfo::System::host_name().filter(|_| address.ip().is_unspecified());
    let target = host.map_or(address.to_string(), |host| format!("{host}:{}", address.port()));
    std::fs::create_dir_all(&folder)?;
    write_json(&folder.join(format!("{role}-{rank}.json")), &json!([{"targets": [target]}]))
}
