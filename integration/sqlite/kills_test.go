//go:build unix

package sqlite_test

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

var kills = flag.Int("kills", 8, "how often a process is killed")

// A ledger has what all processes have reported, by key.
type ledger struct {
	t  *testing.T
	mu sync.Mutex

	lines        int
	locked, runs map[string]bool
	results      map[string]string
}

func (l *ledger) hear(line string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines++
	fields := strings.Fields(line)
	kind, key := fields[0], fields[1]
	if kind == "result" {
		if earlier, has := l.results[key]; has && earlier != fields[2] {
			l.t.Errorf("%s has the results %s and %s", key, earlier, fields[2])
		}
		l.results[key] = fields[2]
		return
	}
	wins := l.locked
	if kind == "ran" {
		wins = l.runs
	}
	if wins[key] {
		l.t.Errorf("a second winner has %s %s", kind, key)
	}
	wins[key] = true
}

// checkNothingIsLost asks a new Guard for each lock and each result that a process was told of.
func (l *ledger) checkNothingIsLost(g *dedup.Guard) {
	ctx := l.t.Context()
	for key := range l.locked {
		if _, err := g.Acquire(ctx, key); !errors.Is(err, dedup.ErrDuplicate) {
			l.t.Errorf("the lock %s is lost: %v", key, err)
		}
	}
	for key := range l.runs {
		got, err := dedup.Do(ctx, g, key, func(context.Context) (string, error) { return "", nil })
		want, isConfirmed := l.results[key]
		if got.Ran || isConfirmed && (err != nil || !strings.HasPrefix(got.Value, want)) {
			l.t.Errorf("the record of %s is lost: %.26q, %v", key, got.Value, err)
		}
	}
}

func TestFourProcessesThroughKills(t *testing.T) {
	testserver.Slow(t)
	path := filepath.Join(t.TempDir(), "dedup.db")
	url := storetest.SQLiteAt(path) + lasting
	l := &ledger{t: t, locked: map[string]bool{}, runs: map[string]bool{}, results: map[string]string{}}
	fleet := make([]*child, 4)
	killAll := func() {
		for _, c := range fleet {
			_ = c.Process.Kill() // all at once, so that none tidies up after another
		}
		for _, c := range fleet {
			<-c.ended
		}
	}
	startAll := func() {
		for i := range fleet {
			fleet[i] = spawn(t, url, l.hear)
		}
	}

	startAll()
	for kill := range *kills {
		victim := kill % len(fleet)
		<-fleet[victim].working
		time.Sleep(rand.N(400 * time.Millisecond)) // spreads the kills over writes, checkpoints and the others' starts
		if kill%5 == 4 {
			killAll() // the next to open the file must recover the WAL
			startAll()
			continue
		}
		fleet[victim].kill()
		fleet[victim] = spawn(t, url, l.hear)
	}
	killAll()

	l.checkNothingIsLost(storetest.Open(t, url))
	checkIntegrity(t, path)
	t.Logf("RESULT %d rounds of kills, %d reports, %d locks, %d runs, %d results", *kills, l.lines, len(l.locked), len(l.runs), len(l.results))
	if len(l.locked) == 0 || len(l.results) == 0 {
		t.Error("the run has exercised too little")
	}
}

func checkIntegrity(t *testing.T, path string) {
	conn, err := sqlite3.Open(path)
	must(t, err)
	defer conn.Close()
	check, _, err := conn.Prepare(`PRAGMA integrity_check`)
	must(t, err)
	defer check.Close()
	if !check.Step() || check.ColumnText(0) != "ok" {
		t.Errorf("the integrity check says %q, %v", check.ColumnText(0), check.Err())
	}
}

func TestAStoppedWriterBlocksTheOthersUntilItDies(t *testing.T) {
	testserver.Slow(t)
	url := storetest.SQLiteURL(t)
	g := storetest.Open(t, url+"?timeout=2s")
	writer := spawn(t, url+lasting, func(string) {})
	<-writer.working
	testserver.Eventually(t, "a stop in a write", func() error {
		must(t, writer.Process.Signal(syscall.SIGSTOP))
		err := g.Ping(t.Context())
		if errors.Is(err, dedup.ErrUnavailable) && strings.Contains(err.Error(), "stopped in a write") {
			return nil
		}
		must(t, writer.Process.Signal(syscall.SIGCONT))
		return errors.Join(errors.New("the writer held no lock"), err)
	})
	writer.kill()
	testserver.Eventually(t, "a write", func() error { return errOf(g.Acquire(t.Context(), time.Now().String())) })
}
