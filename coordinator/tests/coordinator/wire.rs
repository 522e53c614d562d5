//! The gRPC service over real loopback sockets.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use stagger_common::weights::Download;
use stagger_common::{Config, Snapshot, Version};
use stagger_coordinator::{Coordinator, ServedModel, Service};
use stagger_proto::wire::{self, report::Kind};
use stagger_proto::{Access, Client, PROTOCOL};
use stagger_task::data::{Data, Row};
use tokio::runtime::Runtime;
use tokio_stream::StreamExt;
use tonic::Code;

const DESCRIBE: wire::DescribeRequest = wire::DescribeRequest { protocol: PROTOCOL };

struct Learner {
    coordinator: Arc<Coordinator>,
    address: String,
    runtime: Runtime,
}

fn learner(weights: Vec<u8>) -> Learner {
    learner_with(weights, Access::new("secret").unwrap())
}

fn learner_with(weights: Vec<u8>, access: Access) -> Learner {
    let config = Config::from_toml("prompts_per_step = 1\ngroup_size = 2\nmax_new_tokens = 1000000").unwrap();
    let data =
        Data { train: vec![Row { line: 1, prompt: vec![1], answer: "1".into(), ..Row::default() }], ..Data::default() };
    let coordinator = Arc::new(Coordinator::new(&config, data, Snapshot::new(Version(0), weights), None));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let model = ServedModel { files: [].into(), vocabulary: 16, ..ServedModel::default() };
    let address = listener.local_addr().unwrap().to_string();
    let runtime = Service::start(coordinator.clone(), model, listener, access).unwrap();
    Learner { coordinator, address, runtime }
}

async fn connect(address: &str, token: &str) -> Client {
    stagger_proto::connect(address, &Access::new(token).unwrap(), Duration::from_secs(4)).await.unwrap()
}

fn group(tokens: usize) -> wire::Group {
    let logprobs = (0..tokens).map(|index| -1e-6 * index as f32).collect();
    let versions = vec![0; tokens];
    let sample = wire::Sample { tokens: vec![3; tokens], logprobs, versions, reward: Some(0.0), ..Default::default() };
    wire::Group { task: Some(wire::Task::default()), samples: vec![sample; 2], images: Vec::new() }
}

fn taken(coordinator: &Coordinator) -> Vec<wire::Sample> {
    coordinator.take(Duration::ZERO).unwrap()[0].group.iter().map(Into::into).collect()
}

/// Sends one report, and returns how the learner then ends the stream.
async fn report(client: &mut Client, epoch: u64, group: wire::Group) -> Result<(), tonic::Status> {
    let reports = tokio_stream::once(wire::Report { epoch, kind: Some(Kind::Group(group)) });
    client.work(reports).await?.into_inner().collect::<Result<Vec<_>, _>>().await.map(drop)
}

#[test]
fn weights_of_64_mib_and_a_group_of_12_mb_arrive_whole() {
    let weights: Vec<u8> = (0..64u32 << 20).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let Learner { coordinator, address, runtime } = learner(weights.clone());
    runtime.block_on(async {
        let mut client = connect(&address, "secret").await;
        let epoch = client.describe(DESCRIBE).await.unwrap().into_inner().epoch;
        let mut chunks =
            client.weights(wire::WeightsRequest { epoch, ..Default::default() }).await.unwrap().into_inner();
        let mut download = Download::new(epoch, weights.len(), None);
        while let Some(chunk) = chunks.message().await.unwrap() {
            download.add(chunk).unwrap();
        }
        assert!(download.finish().unwrap().bytes() == weights);
        report(&mut client, epoch, group(1_000_000)).await.unwrap();
    });
    assert!(taken(&coordinator) == group(1_000_000).samples);
}

#[test]
fn a_group_whose_experts_take_280_mb_arrives_whole() {
    let access = Access::new("secret").unwrap().with_large_reports(true);
    let Learner { coordinator, address, runtime } = learner_with(vec![0; 8], access);
    let mut large = group(365_000);
    for sample in &mut large.samples {
        (sample.experts, sample.prompt_experts) = (vec![1; 384 * 365_000].into(), vec![2; 384].into());
    }
    runtime.block_on(async {
        let mut client = connect(&address, "secret").await;
        let epoch = client.describe(DESCRIBE).await.unwrap().into_inner().epoch;
        report(&mut client, epoch, large.clone()).await.unwrap();
    });
    assert!(taken(&coordinator) == large.samples);
}

#[test]
fn strangers_and_bad_messages_are_refused_and_the_run_goes_on() {
    let Learner { coordinator, address, runtime } = learner(vec![0; 8]);
    runtime.block_on(async {
        let mut client = connect(&address, "secret").await;
        let epoch = client.describe(DESCRIBE).await.unwrap().into_inner().epoch;
        let mut tokenless = wire::learner_client::LearnerClient::connect(format!("http://{address}")).await.unwrap();
        assert_eq!(tokenless.describe(DESCRIBE).await.unwrap_err().code(), Code::Unauthenticated);
        let mut stranger = connect(&address, "secreT").await;
        assert_eq!(stranger.weights(wire::WeightsRequest::default()).await.unwrap_err().code(), Code::Unauthenticated);
        assert_eq!(report(&mut stranger, epoch, group(3)).await.unwrap_err().code(), Code::Unauthenticated);
        assert!(
            client.describe(wire::DescribeRequest { protocol: 0 }).await.unwrap_err().message().contains("protocol")
        );
        assert!(report(&mut client, epoch + 1, group(3)).await.unwrap_err().message().contains("another start"));

        for (spoil, expected) in [
            ((|group| group.samples[0].tokens[1] = 16) as fn(&mut wire::Group), "token id 16; the model has 16"),
            (|group| group.samples[1].logprobs[0] = f32::NAN, "not finite"),
            (|group| group.samples[1].reward = Some(f64::INFINITY), "not finite"),
            (|group| group.samples[0].versions[2] = 1, "no lease allowed versions 0 to 1"),
            (|group| group.samples[0].logprobs.clear(), "3 tokens come with 0 log-probabilities"),
            (|group| group.samples[0].observed.push(wire::TokenSpan { start: 1, end: 9 }), "between trained tokens"),
            (|group| group.samples[0].observed.push(wire::TokenSpan { start: 1, end: 2 }), "2 tokens come with 3"),
            (|group| group.samples.truncate(1), "must have 2"),
            (|group| group.task = None, "the task is missing"),
            (|group| *group = self::group(0), "must have 1 to 1000000"),
            (|group| group.samples[0].logprobs = vec![0.0; 68 << 20], "too large"),
        ] {
            let mut bad = group(3);
            spoil(&mut bad);
            let refusal = report(&mut client, epoch, bad).await.unwrap_err();
            assert!(refusal.message().contains(expected), "{refusal}");
        }
        assert!(coordinator.take(Duration::ZERO).is_none());
        report(&mut client, epoch, group(3)).await.unwrap();
    });
    assert!(coordinator.take(Duration::ZERO).is_some());
}

/// Forwards to `target`, except while `stalled`.
fn proxy(target: String, stalled: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for near in listener.incoming().map(Result::unwrap) {
            let far = TcpStream::connect(&target).unwrap();
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let (stalled, mut buffer) = (stalled.clone(), [0; 16_384]);
                std::thread::spawn(move || {
                    while let Ok(read @ 1..) = from.read(&mut buffer) {
                        while stalled.load(Ordering::Relaxed) {
                            std::thread::sleep(Duration::from_millis(10));
                        }
                        let _ = to.write_all(&buffer[..read]);
                    }
                });
            }
        }
    });
    address
}

#[test]
fn a_silent_stream_opens_fails_when_the_path_stalls_and_works_again_after() {
    let (Learner { address, runtime, .. }, stalled) = (learner(vec![0; 8]), Arc::new(AtomicBool::new(false)));
    let address = proxy(address, stalled.clone());
    runtime.block_on(async {
        let mut client = connect(&address, "secret").await;
        let mut orders = client.work(tokio_stream::pending()).await.unwrap().into_inner();
        assert_eq!(orders.message().await.unwrap().unwrap().kind, Some(wire::order::Kind::Latest(0)));
        stalled.store(true, Ordering::Relaxed);
        tokio::time::timeout(Duration::from_secs(60), orders.message()).await.expect("it hung").unwrap_err();
        stalled.store(false, Ordering::Relaxed);
        connect(&address, "secret").await.describe(DESCRIBE).await.unwrap();
    });
}
