//! Jobs and CronJobs in a split namespace, while their slots change hands.

use futures::future::try_join_all;
use shoal_sharding::{Layout, Plan};
use shoal_testbed::{MemberSpec, harness::prelude::*};

use crate::rig::{self, Rig};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        counts_stay_exact_and_no_run_starts_twice_across_handoffs,
        #[alone]
        a_job_is_followed_across_the_slots_of_a_split_namespace,
    ]
}

/// Enough for every worker to have some.
const FAMILIES: usize = 6;
const COMPLETIONS: usize = 20;

async fn start_split(t: &Context) -> Result<Rig> {
    rig::directory(t).write_plan(&Plan::new(Layout::splitting([t.namespace()])), None).await?;
    Rig::start(t, rig::options(t, 1, 3)).await
}

fn job_spec(app: &str, behavior: &str) -> Value {
    let pod = json!({"metadata": {"annotations": {BEHAVIOR_ANNOTATION: behavior}}, "spec": {"restartPolicy": "Never"}});
    json!({"template": fixtures::template(app).with(pod)})
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "batch/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Creates a suspended CronJob that keeps no history, and has a run due as soon as it is resumed.
async fn create_cron_job(t: &Context, name: &str) -> Result<Value> {
    let spec = json!({
        "schedule": "@yearly",
        "suspend": true,
        "successfulJobsHistoryLimit": 0,
        "jobTemplate": {"spec": job_spec(name, "exit-0")},
    });
    t.create(object("CronJob", name, spec)).await?;
    t.patch_status("cronjob", name, json!({"status": {"lastScheduleTime": "2020-01-01T00:00:00Z"}})).await
}

async fn wait_succeeded(t: &Context, cron_job: &str) -> Result<Value> {
    t.wait_for("cronjob", cron_job, |cron_job| cron_job["status"]["lastSuccessfulTime"].is_string()).await
}

async fn wait_untracked(t: &Context, count: usize) -> Result<()> {
    eventually(&format!("{count} pods are left, with no finalizer"), || async {
        let pods = t.list("pods", "").await?;
        let tracked = pods.iter().filter(|pod| pod["metadata"]["finalizers"].is_array()).count();
        ensure!((pods.len(), tracked) == (count, 0), "{} are, and {tracked} have one", pods.len());
        Ok(())
    })
    .await
}

async fn counts_stay_exact_and_no_run_starts_twice_across_handoffs(t: Context) -> Result<()> {
    let rig = start_split(&t).await?;
    let names: Vec<_> = (0..FAMILIES).map(|n| (format!("work{n}"), format!("tick{n}"))).collect();
    for ((job, cron_job), mode) in names.iter().zip(["Indexed", "NonIndexed"].into_iter().cycle()) {
        let spec = job_spec(job, "exit-0:1s").with(json!({"completions": COMPLETIONS, "completionMode": mode}));
        t.create(object("Job", job, spec)).await?;
        create_cron_job(&t, cron_job).await?;
    }
    let resume = |families: std::ops::Range<usize>| {
        let resumed = json!({"spec": {"suspend": false}});
        try_join_all(
            names[families].iter().map(|(_, name)| t.patch("cronjob", name, resumed.clone())).collect::<Vec<_>>(),
        )
    };

    t.wait_for("job", "work0", |job| job["status"]["succeeded"].is_number()).await?;
    resume(0..FAMILIES / 2).await?;
    ensure!(rig.terminate("worker-0").await?.success());
    resume(FAMILIES / 2..FAMILIES).await?;
    rig.kill("worker-1").await?;
    rig.add(MemberSpec::worker("joiner"))?;
    // One pod at a time has kept the Jobs busy so far.
    try_join_all(names.iter().map(|(job, _)| t.patch("job", job, json!({"spec": {"parallelism": 4}})))).await?;

    for (job, cron_job) in &names {
        let job = t.wait_for("job", job, |job| job.condition("Complete")["status"] == "True").await?;
        ensure!(job["status"]["succeeded"] == COMPLETIONS && job["status"]["failed"].is_null(), "{}", job["status"]);
        wait_succeeded(&t, cron_job).await?;
    }
    t.wait_count("jobs", "", FAMILIES).await?;
    wait_untracked(&t, FAMILIES * COMPLETIONS).await?;
    ensure!(t.count_writes("create", "jobs")? == FAMILIES);
    ensure!(t.count_writes("create", "pods")? == FAMILIES * (COMPLETIONS + 1));
    rig.finish()
}

/// A Job that is started by hand lives in another slot than its CronJob, and an orphaned pod in another than its Job.
async fn a_job_is_followed_across_the_slots_of_a_split_namespace(t: Context) -> Result<()> {
    let rig = start_split(&t).await?;
    for (n, cascade) in (0..FAMILIES).zip([Cascade::Background, Cascade::Orphan].into_iter().cycle()) {
        let (job, cron_job) = (format!("work{n}"), format!("tick{n}"));
        create_cron_job(&t, &cron_job).await?;
        t.kubectl(&format!("create job manual{n} --from=cronjob/{cron_job}")).await?;
        t.create(object("Job", &job, job_spec(&job, ""))).await?;
        t.wait_count("pods", &format!("app={job}"), 1).await?;
        t.delete_cascading("job", &job, cascade).await?;
    }
    for n in 0..FAMILIES {
        wait_succeeded(&t, &format!("tick{n}")).await?;
    }
    t.wait_count("jobs", "", 0).await?;
    wait_untracked(&t, FAMILIES / 2).await?;
    rig.finish()
}
