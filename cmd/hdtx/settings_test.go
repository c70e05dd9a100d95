package main

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// effective returns a command's flags as its RunE would see them.
func effective(t *testing.T, args ...string) func(flag string) string {
	t.Helper()
	a := newApp()
	cmd, _, err := a.root.Find(args)
	if err != nil {
		t.Fatal(err)
	}
	cmd.RunE = func(*cobra.Command, []string) error { return nil }
	a.root.SetArgs(args)
	if err := a.root.Execute(); err != nil {
		t.Fatal(err)
	}
	return func(flag string) string { return cmd.Flag(flag).Value.String() }
}

func TestFlagBeatsVariableBeatsSectionBeatsTopLevel(t *testing.T) {
	for name, text := range map[string]string{
		"hdtx.yaml": "etcd: [a, b]\ncache: 64 MiB\nseed: 1\nscale: 1\nclients: 1\nlisten: x\nbench:\n  seed: 2\n  scale: 2\n  clients: 2\n  duration: 1m 30s\ninit:\n",
		"hdtx.toml": "etcd = ['a', 'b']\ncache = 67108864\nseed = 1\nscale = 1\nclients = 1\n[bench]\nseed = 2\nscale = 2\nclients = 2\nduration = '90s'\n",
	} {
		t.Setenv("HDTX_CONFIG", writeFile(t, name, text))
		t.Setenv("HDTX_SCALE", "3")
		t.Setenv("HDTX_CLIENTS", "3")
		t.Setenv("HDTX_LOG_LEVEL", "warn")
		value := effective(t, "bench", "tatp", "--clients", "4")
		for flag, want := range map[string]string{
			"etcd": "[a,b]", "cache": "64MiB", "duration": "1m30s", "log-level": "warn", "seed": "2", "scale": "3", "clients": "4",
		} {
			if got := value(flag); got != want {
				t.Errorf("%s: %s is %s, not %s", name, flag, got, want)
			}
		}
	}
}

func TestSettingsAsPeopleWriteThem(t *testing.T) {
	for name, text := range map[string]string{
		"windows.yaml": "\ufeffetcd: [a, b]\r\npprof: true\r\nscheduler: false\r\n",
		"windows.toml": "\ufeffetcd = ['a', 'b']\r\npprof = true\r\nscheduler = false\r\n",
		"words.yaml":   "etcd: a, b,\npprof: yes\nscheduler: Off\n",
	} {
		value := effective(t, "serve", "--config", writeFile(t, name, text))
		if got := value("etcd") + value("pprof") + value("scheduler"); got != "[a,b]truefalse" {
			t.Errorf("%s: %s", name, got)
		}
	}
}

func TestBadTOMLIsLocated(t *testing.T) {
	expectRun(t, exitUsage, "line 2", "version", "--config", writeFile(t, "hdtx.toml", "[memnode]\nsize = 8GiB\n"))
}

// silentURL stands for an etcd that the command must not need.
func silentURL(t *testing.T) string {
	server := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(server.Close)
	return server.URL
}

func TestDirOnTheCommandLineBeatsTheClusterInTheSettings(t *testing.T) {
	etcd := silentURL(t)
	t.Setenv("HDTX_CONFIG", writeFile(t, "hdtx.yaml", "etcd: "+etcd+"\netcd-prefix: /p\nsecret-file: missing\n"))
	dir := filepath.Join(t.TempDir(), "data")
	expectRun(t, exitOK, "records 4", "restore", "--dir", dir, "--size=8MiB", releasedBackup)
	expectRun(t, exitOK, "problems 0", "check", "--dir", dir)
	if got := effective(t, "bench", "tatp", "--dir", dir)("etcd"); got != "[]" {
		t.Errorf("bench has --etcd %s", got)
	}
	if got := effective(t, "memnode", "--dir", dir)("etcd"); got != "["+etcd+"]" {
		t.Errorf("memnode has --etcd %s", got)
	}
}

func TestShortSecretIsABadSetting(t *testing.T) {
	etcd, listen := "--etcd="+silentURL(t), "--listen=127.0.0.1:0"
	for _, args := range [][]string{{"memnode", "--durability=memory", listen}, {"serve", etcd, listen}, {"status", etcd}, {"doctor"}} {
		expectRun(t, exitUsage, "at least 16", append(args, "--secret-file", writeFile(t, "secret", "short"))...)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	etcd := silentURL(t)
	for _, tc := range []struct{ args, env, yaml, want string }{
		{args: "bnech", want: "bench"},
		{args: "bench", want: "name a workload"},
		{args: "bench ycsb", want: "ycsb"},
		{args: "bench tatp --colour", want: "--colour"},
		{args: "bench tatp --cache lots", want: "--cache"},
		{args: "bench tatp --duration 5", want: "--duration"},
		{args: "bench tatp --fabric udp", want: "local, tcp, verbs"},
		{args: "bench tatp --replicas 4", want: "from 1 to 3"},
		{args: "bench tatp --replicas 3 --nodes 2", want: "--nodes"},
		{args: "bench tatp --fabric tcp --rtt 3us", want: "--rtt"},
		{args: "bench tatp --fabric tcp --node-cpus 3-1", want: "--node-cpus"},
		{args: "bench tatp --etcd-user me", want: "need --etcd"},
		{args: "bench smallbank --scale 1", want: "--scale"},
		{args: "bench micro --zipf NaN", want: "--zipf"},
		{args: "bench micro --value-size 1TiB", want: "--value-size"},
		{args: "init", want: "--etcd"},
		{args: "memnode", want: "--dir"},
		{args: "memnode --durability memory --listen :7400", want: "--listen"},
		{args: "memnode --durability memory --secret-file /dev/null", want: "--secret-file"},
		{args: "memnode --durability memory --size 1,5GiB", want: "comma"},
		{args: "memnode --durability memory --size 1", want: "at least 4MiB"},
		{args: "bench smallbank --size 1 --fabric tcp", want: "at least 4MiB"},
		{args: "serve --durability memory --size 1", want: "at least 4MiB"},
		{args: "memnode --durability memory --listen 192.0.2.1:7400", want: "needs --secret-file"},
		{args: "backup --dir data", want: "want one FILE"},
		{args: "drain a b", want: "want one NODE"},
		{args: "check --dir data --etcd " + etcd, want: "exclude each other"},
		{args: "check", yaml: "dir: data\netcd: " + etcd, want: "exclude each other"},
		{args: "status", yaml: "json: maybe", want: "true or false"},
		{args: "version --config hdtx.ini", want: ".toml"},
		{args: "version --config missing.yaml", want: "missing.yaml"},
		{args: "bench tatp", env: "HDTX_WORKER=2", want: "HDTX_WORKER"},
		{args: "bench tatp", env: "HDTX_WORKERS=two", want: "HDTX_WORKERS"},
		{args: "bench tatp", yaml: "wrokers: 2", want: `"wrokers"`},
		{args: "bench tatp", yaml: "memnode: {workers: 2}", want: `"memnode.workers"`},
		{args: "bench tatp", yaml: "bench: {cache: much}", want: `"bench.cache"`},
		{args: "bench tatp", yaml: "workers: [", want: "hdtx.yaml"},
	} {
		t.Run(tc.args, func(t *testing.T) {
			if name, value, ok := strings.Cut(tc.env, "="); ok {
				t.Setenv(name, value)
			}
			if tc.yaml != "" {
				t.Setenv("HDTX_CONFIG", writeFile(t, "hdtx.yaml", tc.yaml))
			}
			if code, stdout, stderr := runHere(t, strings.Fields(tc.args)...); code != exitUsage || stdout != "" || !strings.Contains(stderr, tc.want) {
				t.Errorf("exit code %d, output %q, error %q; want it to name %s", code, stdout, stderr, tc.want)
			}
		})
	}
}

func TestHelpVersionAndCompletion(t *testing.T) {
	for args, want := range map[string]string{
		"version":                          "hdtx ",
		"bench tpcc --help":                "Examples:",
		"completion bash":                  "__start_hdtx",
		"__complete bench tatp --fabric v": "verbs",
	} {
		if code, stdout, stderr := runHere(t, strings.Fields(args)...); code != exitOK || !strings.Contains(stdout, want) {
			t.Errorf("%s: exit code %d, output %q, error %q", args, code, stdout, stderr)
		}
	}
}
