//go:build unix

package cli_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/cmdtest"
)

func TestCheckPassesAndReportsRisks(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"maxmemory 1gb", "maxmemory-policy allkeys-lru"}})
	server.Do("set", "theirs", "v")
	p := cmdtest.Start(t, "redis://"+server.Addr+"?allow_eviction=true&namespace=shop&lock_ttl=1s&token_ttl=1m&retention=1h&lease=9s&max_run=1h&timeout=9s", "check")
	code, out := p.Finish()
	if code != 0 || !strings.Contains(out, `risk: Redis has maxmemory-policy "allkeys-lru"`) || !strings.HasSuffix(out, "redis: 38 passed, 0 failed\n") ||
		strings.Count(p.Log.String(), "ok ") != 38 {
		t.Errorf("%d, %s, %s", code, out, &p.Log)
	}
	for _, key := range server.Do("keys", "*").([]any) {
		if ttl := server.Do("ttl", key).(int64); (key == "theirs") != (ttl == -1) || key != "theirs" && !strings.HasPrefix(key.(string), "conformance-") {
			t.Errorf("%s has a TTL of %d", key, ttl)
		}
	}
}

func TestCheckOnMySQL(t *testing.T) {
	t.Parallel()
	server := testserver.StartMySQL(t, testserver.Options{Config: []string{"innodb-flush-log-at-trx-commit=2"}})
	p := cmdtest.Start(t, testserver.MySQLAt(server.Addr)+"?parseTime=true&timeout=1m&connect_timeout=60", "check")
	if code, out := p.Finish(); code != 0 || !strings.Contains(out, "risk: innodb_flush_log_at_trx_commit is 2") || !strings.HasSuffix(out, "mysql: 38 passed, 0 failed\n") {
		t.Errorf("%d, %s, %s", code, out, &p.Log)
	}
}

func TestCheckTellsOfAFullStore(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"maxmemory 1"}})
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	cluster.Nodes[0].Do("config", "set", "maxmemory", 1)
	for _, url := range []string{"redis://" + server.Addr, "redis+cluster://" + cluster.Hosts()} {
		p := cmdtest.Start(t, url, "check")
		if code, out := p.Finish(); code != 69 || !strings.Contains(p.Log.String(), "store is full") {
			t.Errorf("%s: %d, %s, %s", url, code, out, &p.Log)
		}
	}
}

func TestCheckTellsOtherTroubleFromAFailedGuarantee(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"user app on >SECRET ~dedup:* +@all"}})
	for _, c := range []struct {
		user, cause string
		code        int
		meanwhile   func(*cmdtest.Program)
	}{
		{"app:SECRET@", "starts with conformance-", 69, nil},
		{"", "interrupt", 70, func(p *cmdtest.Program) { must(t, p.Process.Signal(os.Interrupt)) }},
		{"", "store unavailable", 69, func(*cmdtest.Program) { server.Kill() }},
	} {
		p := cmdtest.StartWith(t, func(cmd *exec.Cmd) { cmd.Stderr = cmd.Stdout }, "redis://"+c.user+server.Addr+"?timeout=2s", "check")
		if c.meanwhile != nil {
			c.meanwhile(p.AwaitLine())
		}
		if code, out := p.Finish(); code != c.code || !strings.Contains(out, c.cause) || strings.Contains(out, "guard/") {
			t.Errorf("%d, %s; want %d, %q", code, out, c.code, c.cause)
		}
	}
}
