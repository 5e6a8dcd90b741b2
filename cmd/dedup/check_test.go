//go:build unix

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/testserver"
)

func TestCheckPassesAndReportsRisks(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"maxmemory-policy allkeys-lru"}})
	server.Do("set", "theirs", "v")
	p := start(t, "redis://"+server.Addr+"?namespace=shop&lock_ttl=1s&token_ttl=1m&retention=1h&lease=9s&max_run=1h&timeout=9s", "check")
	code, out := p.finish()
	if code != 0 || !strings.Contains(out, `risk: Redis has maxmemory-policy "allkeys-lru"`) || !strings.HasSuffix(out, "redis: 25 passed, 0 failed\n") ||
		strings.Count(p.stderr.String(), "ok ") != 25 {
		t.Errorf("%d, %s, %s", code, out, &p.stderr)
	}
	for _, key := range server.Do("keys", "*").([]any) {
		if ttl := server.Do("ttl", key).(int64); (key == "theirs") != (ttl == -1) || key != "theirs" && !strings.HasPrefix(key.(string), "conformance-") {
			t.Errorf("%s has a TTL of %d", key, ttl)
		}
	}
}

func TestCheckFails(t *testing.T) {
	t.Parallel()
	var r struct {
		Backend        string
		Passed, Failed int
		Checks         []struct{ Name, Error string }
	}
	code, out := start(t, "memory://?max_entries=1", "check", "--json").finish()
	must(t, json.Unmarshal([]byte(out), &r))
	if code != 1 || r.Backend != "memory" || r.Passed == 0 || r.Failed == 0 || !strings.Contains(fmt.Sprint(r.Checks), "store is full") {
		t.Errorf("%d, %s", code, out)
	}
}

func TestCheckTellsOtherTroubleFromAFailedGuarantee(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"user app on >SECRET ~dedup:* +@all"}})
	for _, c := range []struct {
		user, cause string
		code        int
		meanwhile   func(*program)
	}{
		{"app:SECRET@", "starts with conformance-", 69, nil},
		{"", "interrupt", 70, func(p *program) { must(t, p.Process.Signal(os.Interrupt)) }},
		{"", "store unavailable", 69, func(*program) { server.Kill() }},
	} {
		p := startWith(t, func(cmd *exec.Cmd) { cmd.Stderr = cmd.Stdout }, "redis://"+c.user+server.Addr+"?timeout=2s", "check")
		if c.meanwhile != nil {
			c.meanwhile(p.awaitLine())
		}
		if code, out := p.finish(); code != c.code || !strings.Contains(out, c.cause) || strings.Contains(out, "guard/") {
			t.Errorf("%d, %s; want %d, %q", code, out, c.code, c.cause)
		}
	}
}
