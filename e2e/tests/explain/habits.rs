//! kubectl's flags, its plugins, completion and colour.

use std::{fs, os::unix::fs::symlink};

use diskmoor_sandbox::objects;

use super::{ExplainRig, fails, succeeds};
use crate::rig::create;

#[tokio::test]
async fn objects_and_clusters_are_found_as_kubectl_finds_them_and_mistakes_get_a_remedy() {
    let scene = ExplainRig::set().await;
    let (id, pod) = (&scene.rig.id, scene.rig.name("app"));
    create(&scene.rig.pods(), objects::pod(id, &pod, &[], Some(&scene.a.name))).await;
    for words in
        ["explain pod/@", "explain pods @", "explain Po/@ -n default -A", "-n % explain pod/@", "-n% explain pod/@"]
    {
        assert_eq!(
            scene.json(&words.replace('@', &pod).replace('%', id)).await["object"]["namespace"],
            **id,
            "{words}"
        );
    }

    let elsewhere = scene.rig.dir.join("another config");
    let config = fs::read_to_string(&scene.kubeconfig).unwrap();
    fs::write(&elsewhere, config.replace("current-context: diskmoor-sandbox", "")).unwrap();
    let with_file = |words: &str| {
        let mut command = scene.diskmoor(words);
        command.env_remove("KUBECONFIG").arg("--kubeconfig").arg(&elsewhere);
        command
    };
    assert!(fails(with_file("status")).await.contains("pass --context (it has: diskmoor-sandbox)"));
    scene.rig.schedule("typo", &["nowhere"]).await;
    let screen = succeeds(with_file(&format!("--context diskmoor-sandbox status -n {id}"))).await;
    assert!(screen.contains(&format!("'--kubeconfig={}' --context=diskmoor-sandbox", elsewhere.display())), "{screen}");

    for (words, remedy) in [
        ("explain pod/absent", "name another with -n"),
        ("explain pvc/absent -A", "no namespace has"),
        ("explain node/absent", "kubectl get node"),
        ("explain absent", "write pod/NAME"),
        ("explain service/x", "write pod/NAME"),
        ("explain pod/../secrets", "no object can be named"),
        ("explain pod/a pod/b", "one object at a time"),
        ("status -n a/b", "lower-case letters"),
        ("status -o yaml", "text, json"),
        ("status --context absent", "it has: diskmoor-sandbox"),
    ] {
        let said = fails(scene.diskmoor(words)).await;
        assert!(said.contains(remedy), "{words}: {said}");
    }
}

#[tokio::test]
async fn kubectl_runs_it_as_a_plugin_and_completes_its_words() {
    let scene = ExplainRig::set().await;
    for name in ["diskmoor", "kubectl-diskmoor", "kubectl_complete-diskmoor"] {
        symlink(env!("CARGO_BIN_EXE_diskmoor"), scene.rig.dir.join(name)).unwrap();
    }
    let run = async |line: &str| succeeds(scene.shell(line).await).await;
    let help = run("kubectl diskmoor --help").await;
    assert!(help.contains("Usage: kubectl diskmoor") && !help.contains("\n  controller"), "{help}");
    scene.rig.schedule("typo", &["nowhere"]).await;
    let screen = run(&format!("kubectl diskmoor status -n {}", scene.rig.id)).await;
    let line = screen.lines().find(|line| line.contains("kubectl diskmoor explain")).expect(&screen);
    assert!(run(line).await.contains("pod/typo is stuck: ClaimMissing"));

    for (words, offered) in [
        ("ex", "explain\n:4\n"),
        ("explain pv", "pvc/\npv/\n:6\n"),
        ("status --w", "--watch\n:4\n"),
        ("status -o ''", "text\njson\n:4\n"),
        ("status --kubeconfig ''", ":0\n"),
    ] {
        let said = run(&format!("kubectl __complete diskmoor {words}")).await;
        assert!(said.ends_with(offered), "{words}: {said}");
    }
    let complete = "COMP_WORDS=(diskmoor status --wa) COMP_CWORD=2; _diskmoor diskmoor --wa status; echo $COMPREPLY";
    assert_eq!(run(&format!("/bin/bash -c 'source <(diskmoor completions bash); {complete}'")).await, "--watch\n");
}

#[tokio::test]
async fn colour_is_only_for_a_terminal_that_wants_it() {
    let scene = ExplainRig::set().await;
    let words = format!("explain node/{}", scene.a.name);
    assert!(!scene.text(&words).await.contains('\x1b'));
    // Python, which other tests need too, lends it a terminal.
    let on_terminal = async |name: &str, value: &str| {
        let mut command = scene.command("python3");
        command.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", env!("CARGO_BIN_EXE_diskmoor")]);
        command.args(words.split(' ')).env("PATH", std::env::var_os("PATH").unwrap()).env(name, value);
        let said = succeeds(command).await;
        assert!(said.contains("has no trouble"), "{said}");
        said.contains('\x1b')
    };
    assert!(on_terminal("TERM", "xterm").await);
    assert!(!on_terminal("NO_COLOR", "1").await && !on_terminal("TERM", "dumb").await);
}
