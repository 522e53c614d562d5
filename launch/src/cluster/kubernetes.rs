//! `launch kubernetes`: manifests for one run. The learners are one indexed Job, and the servers another.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use stagger_common::config::keys;
use stagger_common::files::read_text;
use stagger_common::terminal::warn;

use super::learner::PORT;
use super::order::{self, Order, SETTINGS_FILE, TOKEN_FILE};
use crate::console::failure::{INTERRUPTED, preflight};
use crate::console::output;
use crate::job::paths;

const CONTAINERFILE: &str = include_str!("../../../Containerfile");
/// Bad input, which would only come again.
const REFUSED: u8 = 2;

#[derive(clap::Args)]
pub struct Arguments {
    /// The image that every pod runs; the Containerfile beside the manifests builds one
    #[arg(long, value_name = "IMAGE")]
    image: String,
    /// The persistent volume claim that holds the run's folder; every pod must be able to mount it at once
    #[arg(long, value_name = "NAME", default_value = "stagger")]
    claim: String,
    /// Where the pods see that volume, and this machine too [default: the folder that holds --out]
    #[arg(long, value_name = "DIR")]
    mount: Option<PathBuf>,
    /// Seconds that a pod which is told to stop has for its checkpoint
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    notice: u16,
    #[command(flatten)]
    order: order::Arguments,
}

struct Manifests<'a> {
    arguments: &'a Arguments,
    order: Order,
    /// Of every object, and so of the learners' hosts too.
    name: String,
    mount: PathBuf,
    /// Where the manifests are written. A pod has the Secret's files there.
    folder: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let manifests = preflight(|| {
        let image = &arguments.image;
        ensure!(
            !image.is_empty() && !image.contains(char::is_whitespace),
            "`--image` is {image:?}, which names no image"
        );
        let order = Order::new(&arguments.order)?;
        let usual = || Ok(order.out.parent().context("`--out` is the root folder")?.to_owned());
        let mount = arguments.mount.as_ref().map_or_else(usual, |mount| anyhow::Ok(std::path::absolute(mount)?))?;
        ensure!(
            order.out.starts_with(&mount),
            "`--out` must lie within `--mount`, or the run would be lost with its pods"
        );
        ensure!(mount.parent().is_some(), "a volume cannot be mounted at /; put `--out` in a folder");
        order.out.to_str().with_context(|| format!("{} is not UTF-8", order.out.display()))?;
        Ok(Manifests { arguments, name: name_of(&order.out), mount, folder: order.out.join("kubernetes"), order })
    })?;
    let Manifests { order, name, mount, folder, .. } = &manifests;
    for path in paths::local(&order.config)?.iter().filter(|path| !path.starts_with(mount)) {
        warn(format!(
            "{} is outside {}, so the image must have it there; see `--mount`",
            path.display(),
            mount.display()
        ));
    }
    order.write(folder)?;
    // Only its owner may read the Secret.
    let write = |file: &str, object: Value, mode: u32| -> Result<()> {
        let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(folder.join(file))?;
        Ok(file.write_all(serde_yaml_ng::to_string(&object)?.as_bytes())?)
    };
    write("secret.yaml", manifests.secret()?, 0o600)?;
    write("service.yaml", manifests.service(), 0o644)?;
    write("network.yaml", manifests.network_policy(), 0o644)?;
    write("learners.yaml", manifests.learners(), 0o644)?;
    if order.servers() > 0 {
        write("rollouts.yaml", manifests.servers(), 0o644)?;
    }
    std::fs::write(folder.join("Containerfile"), CONTAINERFILE)?;
    // kubectl would take the keys' file for a manifest. The Secret has them.
    if folder.join(keys::FILE).exists() {
        std::fs::remove_file(folder.join(keys::FILE))?;
    }
    let apply = shlex::try_join(["kubectl", "apply", "-f", &folder.to_string_lossy()])?;
    output::fields(arguments.order.json, &json!({"name": name, "manifests": folder, "apply": apply, "out": order.out}))
}

/// A DNS label, which differs for runs whose folders have one name.
fn name_of(out: &Path) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let last = String::from_iter(out.file_name().unwrap_or_default().to_string_lossy().chars().take(24).map(plain));
    format!("stagger-{last}-{:06x}", xxhash_rust::xxh3::xxh3_64(out.as_os_str().as_encoded_bytes()) >> 40)
}

/// Kubernetes would put a variable in the place of `$(NAME)`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// What differs between the two Jobs.
struct Pods {
    role: &'static str,
    count: usize,
    /// In each pod, with a GPU each if there are any.
    processes: usize,
    megabytes: u64,
    command: Vec<String>,
    variables: Vec<(&'static str, String)>,
    restarts: usize,
}

impl Manifests<'_> {
    fn object(&self, version: &str, kind: &str, name: &str) -> Value {
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": self.labels()}})
    }

    fn labels(&self) -> Value {
        json!({"app.kubernetes.io/name": "stagger", "app.kubernetes.io/instance": self.name})
    }

    fn secret(&self) -> Result<Value> {
        let present =
            [TOKEN_FILE, SETTINGS_FILE, keys::FILE].into_iter().filter(|file| self.folder.join(file).exists());
        let files = present.map(|file| Ok((file.into(), read_text(&self.folder.join(file))?.into())));
        let mut secret = self.object("v1", "Secret", &self.name);
        secret["stringData"] = files.collect::<Result<Map<_, _>>>()?.into();
        Ok(secret)
    }

    /// It only gives each pod a name.
    fn service(&self) -> Value {
        let mut service = self.object("v1", "Service", &self.name);
        service["spec"] = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": self.labels()});
        service
    }

    /// The ports on which learners meet take no token, so only the run's own pods may reach them.
    fn network_policy(&self) -> Value {
        let own = json!({"podSelector": {"matchLabels": self.labels()}});
        let mut ingress = vec![json!({"from": [own]})];
        let metrics = self.order.config.prometheus.address.parse::<SocketAddr>();
        if let Some(port) = metrics.ok().map(|address| address.port()).filter(|port| *port > 0) {
            // A pod's processes count up from it, and ask for a token of their own.
            let last = port.saturating_add(self.order.gpus_per_node.max(1) as u16 - 1);
            ingress.push(json!({"ports": [{"port": port, "endPort": last}]}));
        }
        let mut policy = self.object("networking.k8s.io/v1", "NetworkPolicy", &self.name);
        policy["spec"] = json!({"podSelector": own["podSelector"], "policyTypes": ["Ingress"], "ingress": ingress});
        policy
    }

    fn first_learner(&self) -> String {
        format!("{0}-learner-0.{0}", self.name)
    }

    fn flag(&self, name: &str, file: &str) -> String {
        literal(&format!("--{name}={}", self.folder.join(file).display()))
    }

    /// Those on one node share a pod, so that NCCL can take the links between their GPUs.
    fn learners(&self) -> Value {
        let Order { config, gpus_per_node, out, .. } = &self.order;
        let each = (1..=*gpus_per_node).rfind(|each| config.learners.is_multiple_of(*each)).unwrap_or(1);
        let (count, master) = (config.learners / each, self.first_learner());
        let mut command = Vec::new();
        if each > 1 {
            command.extend(["bash", "-c", include_str!("pod.sh"), "learners"].map(literal));
        }
        command.extend(["launch", "learner", "--resume"].map(String::from));
        command.extend([literal(&format!("--out={}", out.display())), format!("--listen=0.0.0.0:{PORT}")]);
        command.extend([self.flag("config", SETTINGS_FILE), self.flag("token-file", TOKEN_FILE)]);
        self.job(Pods {
            role: "learner",
            count,
            processes: each,
            megabytes: self.order.megabytes()[0],
            command,
            variables: vec![
                ("WORLD_SIZE", config.learners.to_string()),
                ("LOCAL_WORLD_SIZE", each.to_string()),
                ("MASTER_ADDR", master),
            ],
            restarts: config.learner.max_restarts,
        })
    }

    fn servers(&self) -> Value {
        let mut command = Vec::from(["launch", "rollout"].map(String::from));
        command.extend([format!("--connect={}:{PORT}", self.first_learner()), self.flag("token-file", TOKEN_FILE)]);
        command.extend(self.order.server_flags().iter().map(|flag| literal(flag)));
        self.job(Pods {
            role: "rollout",
            count: self.order.servers(),
            processes: self.order.ranks,
            megabytes: self.order.megabytes()[1],
            command,
            variables: Vec::new(),
            restarts: self.order.config.rollout.max_restarts,
        })
    }

    fn job(&self, Pods { role, count, processes, megabytes, command, variables, restarts }: Pods) -> Value {
        let Arguments { image, claim, notice, .. } = self.arguments;
        let index = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
        let mut env = vec![json!({"name": "RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}})];
        // A model is then downloaded once, and not by each pod.
        let hub = ("HF_HOME", literal(&self.mount.join("huggingface").to_string_lossy()));
        env.extend(variables.into_iter().chain([hub]).map(|(name, value)| json!({"name": name, "value": value})));
        // Without a limit, a process would start a thread for each of the node's cores.
        let mut limits = json!({"cpu": (processes * self.order.cpus).to_string()});
        if self.order.gpus_per_node > 0 {
            limits["nvidia.com/gpu"] = processes.to_string().into();
        }
        let container = json!({
            "name": role,
            "image": image,
            "command": command,
            "workingDir": self.mount,
            "env": env,
            "resources": {"requests": {"memory": format!("{}M", processes as u64 * megabytes)}, "limits": limits},
            "volumeMounts": [
                {"name": "shared", "mountPath": self.mount},
                {"name": "secret", "mountPath": self.folder, "readOnly": true},
                {"name": "nccl", "mountPath": "/dev/shm"},
            ],
        });
        let pod = json!({
            "restartPolicy": "Never",
            "subdomain": self.name,
            // As process 1, a server would ignore the signal to stop.
            "shareProcessNamespace": true,
            "terminationGracePeriodSeconds": notice,
            "automountServiceAccountToken": false,
            "containers": [container],
            "volumes": [
                {"name": "shared", "persistentVolumeClaim": {"claimName": claim}},
                {"name": "secret", "secret": {"secretName": self.name}},
                {"name": "nccl", "emptyDir": {"medium": "Memory"}},
            ],
        });
        let on_exit =
            |action: &str, code: u8| json!({"action": action, "onExitCodes": {"operator": "In", "values": [code]}});
        let evicted = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
        let mut job = self.object("batch/v1", "Job", &format!("{}-{role}", self.name));
        job["spec"] = json!({
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            // One learner's end takes all the others with it.
            "backoffLimit": count * restarts,
            // A new pod must not meet the old one while that saves.
            "podReplacementPolicy": "Failed",
            "podFailurePolicy": {"rules": [evicted, on_exit("Ignore", INTERRUPTED), on_exit("FailJob", REFUSED)]},
            "template": {"metadata": {"labels": self.labels()}, "spec": pod},
        });
        job
    }
}
