//! Times the gRPC service beside plain TCP: weights over a path with a delay, and small calls over none.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use stagger_common::weights::Download;
use stagger_common::{Config, Snapshot, Version};
use stagger_coordinator::{Coordinator, ServedModel, Service};
use stagger_proto::{Access, Client, PROTOCOL, wire};
use stagger_task::data::{Data, Row};

const MIB: usize = 1 << 20;
const BYTES: usize = 256 * MIB;
const ONE_WAY: Duration = Duration::from_millis(10);
const ROUNDS: usize = 15;

// As in `launch`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs `handle` on each connection to the address that it returns.
fn serve(handle: impl Fn(TcpStream) -> Result<()> + Send + 'static) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || listener.incoming().try_for_each(|stream| handle(stream?)));
    Ok(address)
}

/// Passes each byte on `ONE_WAY` after it came, with no limit on how many are under way.
fn delay(mut from: TcpStream, mut to: TcpStream) {
    let ((send, under_way), (give_back, spare)) = (mpsc::channel(), mpsc::channel());
    thread::spawn(move || -> Result<()> {
        loop {
            let mut buffer = spare.try_recv().unwrap_or_else(|_| vec![0; MIB]);
            match from.read(&mut buffer)? {
                0 => return Ok(()),
                len => send.send((Instant::now() + ONE_WAY, buffer, len))?,
            }
        }
    });
    thread::spawn(move || -> Result<()> {
        to.set_nodelay(true)?;
        for (due, buffer, len) in under_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&buffer[..len])?;
            // The reader may have ended.
            let _ = give_back.send(buffer);
        }
        Ok(to.shutdown(Shutdown::Write)?)
    });
}

fn far_from(target: SocketAddr) -> Result<SocketAddr> {
    serve(move |near| {
        let far = TcpStream::connect(target)?;
        delay(near.try_clone()?, far.try_clone()?);
        delay(far, near);
        Ok(())
    })
}

/// Asks with one byte, and neither keeps nor checks the answer.
fn plain(stream: &mut TcpStream) -> Result<()> {
    let mut buffer = vec![0; MIB];
    stream.write_all(&[0])?;
    Ok((0..BYTES / MIB).try_for_each(|_| stream.read_exact(&mut buffer))?)
}

async fn download(client: &mut Client, epoch: u64) -> Result<()> {
    let mut download = Download::new(epoch, BYTES, None);
    let mut chunks = client.weights(wire::WeightsRequest { epoch, ..Default::default() }).await?.into_inner();
    while let Some(chunk) = chunks.message().await? {
        download.add(chunk)?;
    }
    download.finish()?;
    Ok(())
}

fn median_seconds(count: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    };
    let mut times = (0..count).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[count / 2].as_secs_f64())
}

fn main() -> Result<()> {
    stagger_model::runtime::start(1, false);
    let weights: Vec<u8> = (0..BYTES as u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let data = Data { train: vec![Row { prompt: vec![1], ..Row::default() }], ..Data::default() };
    let coordinator = Coordinator::new(&Config::from_toml("")?, data, Snapshot::new(Version(0), weights.clone()), None);
    let (listener, access) = (TcpListener::bind("127.0.0.1:0")?, Access::new("benchmark")?);
    let learner = listener.local_addr()?;
    let model = ServedModel { files: [].into(), vocabulary: 16, ..ServedModel::default() };
    let _service = Service::start(Arc::new(coordinator), model, listener, access.clone())?;
    let source = serve(move |mut stream| {
        loop {
            stream.read_exact(&mut [0])?;
            stream.write_all(&weights)?;
        }
    })?;

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let connect = |address: SocketAddr| {
        runtime.block_on(stagger_proto::connect(&address.to_string(), &access, Duration::from_secs(60)))
    };
    let (mut near, mut far) = (connect(learner)?, connect(far_from(learner)?)?);
    let mut stream = TcpStream::connect(far_from(source)?)?;
    let epoch = runtime.block_on(near.describe(wire::DescribeRequest { protocol: PROTOCOL }))?.into_inner().epoch;

    let call = median_seconds(501, || Ok(runtime.block_on(near.get_status(wire::StatusRequest {})).map(drop)?))?;
    let theirs = median_seconds(ROUNDS, || plain(&mut stream))?;
    let ours = median_seconds(ROUNDS, || runtime.block_on(download(&mut far, epoch)))?;
    let [grpc, tcp] = [ours, theirs].map(|seconds| ((BYTES / MIB) as f64 / seconds).round());
    println!(
        "{}",
        json!({"name": "wire", "mib_per_s": grpc, "plain_tcp": tcp, "small_call_ms": (1e6 * call).round() / 1e3})
    );
    Ok(())
}
