//! The contract between the API server in memory and the real one. Every test runs on both, as `memory::…` and as
//! `real::…`. The real ones share one control plane. In memory each runs twice, as on a new etcd and as on an old one.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod context;
mod deletion;
mod faults;
mod fence;
mod fixtures;
mod forms;
mod reads;
mod server;
mod writes;

use std::{process::ExitCode, sync::Arc};

use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use shoal_testbed::{Cluster, ClusterOptions};
use tokio::{
    runtime::{Builder, Runtime},
    sync::{OnceCell, RwLock},
};

use crate::{context::Context, server::Server};

/// The tests mostly wait.
const CONCURRENT_TESTS: usize = 8;

#[derive(Clone, Copy)]
struct Test {
    path: &'static str,
    body: fn(Context) -> LocalBoxFuture<'static, ()>,
}

/// Lists the tests of a module. Each is an `async fn(Context)`.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub(crate) const TESTS: &[$crate::Test] =
            &[$($crate::Test { path: concat!(module_path!(), "::", stringify!($test)), body: |t| Box::pin($test(t)) }),*];
    };
}

/// The real control plane, which starts with the first test that needs it.
struct Real {
    cluster: OnceCell<Cluster>,
    /// Shared by ordinary tests, and held outright by one that disturbs the server.
    floor: RwLock<()>,
    runtime: Runtime,
}

fn main() -> ExitCode {
    let real = Arc::new(Real { cluster: OnceCell::new(), floor: RwLock::new(()), runtime: Runtime::new().unwrap() });
    let ordinary = [reads::TESTS, writes::TESTS, deletion::TESTS, forms::TESTS, fence::TESTS].concat();
    let tests = ordinary.iter().map(|&test| (test, false)).chain(faults::TESTS.iter().map(|&test| (test, true)));

    let mut trials = Vec::new();
    for (index, (test, is_alone)) in tests.enumerate() {
        let (name, real) = (test.path.trim_start_matches("contract::"), real.clone());
        let run = async move |server| (test.body)(Context::enter(server, format!("t{index}")).await).await;
        trials.push(Trial::test(format!("memory::{name}"), move || {
            let runtime = Builder::new_current_thread().enable_time().start_paused(true).build()?;
            runtime.block_on(async {
                shoal_seams::simulate(1, "2030-01-01T00:00:00Z".parse().unwrap());
                for progress_requests in [true, false] {
                    run(Server::in_memory(progress_requests)).await;
                }
            });
            Ok(())
        }));
        trials.push(Trial::test(format!("real::{name}"), move || {
            real.runtime.block_on(async {
                let cluster = real.cluster.get_or_try_init(|| Cluster::start(ClusterOptions::default())).await?;
                let _floor = if is_alone { Err(real.floor.write().await) } else { Ok(real.floor.read().await) };
                run(Server::Real(cluster.clone())).await;
                Ok(())
            })
        }));
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CONCURRENT_TESTS);
    libtest_mimic::run(&arguments, trials).exit_code()
}
