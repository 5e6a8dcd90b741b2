package sim

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var plantsBugs = flag.Bool("bugs", false, "build the simulation once with each planted bug, and expect it to fail")

// A bug replaces one piece of the engine's source.
type bug struct {
	name     string
	file     string // from the module's root
	old, new string
	caughtBy check
}

var bugs = []bug{
	{
		"no margin", "internal/lease/keep.go",
		"k.left() - Margin(l.terms.TTL)", "k.left()", oneHolder,
	},
	{
		"late win not renewed", "internal/lease/claim.go",
		"if !slices.ContainsFunc(holds, (*hold).isAgedWin) {", "if true {", oneHolder,
	},
	{
		"horizon counted from after the write", "internal/lease/claim.go",
		"h.start = reply.SentAt", "h.start = time.Now()", oneHolder,
	},
	{
		"record without comparing", "internal/lease/record.go",
		"if reply.Err == nil && reply.Current == nil {",
		`if reply.Err == nil && reply.Current != nil && !h.adopt(reply.Current) {
			reply = a.Do(dispatch.Op{Kind: dispatch.Swap, Key: h.lease.key, Old: reply.Current, Value: r.value, TTL: r.retention})
		} else if reply.Err == nil && reply.Current == nil {`, oneResult,
	},
	{
		"release of another's claim", "internal/lease/release.go",
		"reply := a.Begun().Do(h.deleteOp())",
		`reply := a.Begun().Do(h.deleteOp())
		if other := reply.Current; other != nil && other[1] == 'C' {
			reply = a.Begun().Do(dispatch.Op{Kind: dispatch.Delete, Key: h.lease.key, Old: other})
		}`, oneHolder,
	},
	{
		"no release after a hang-up", "internal/lease/claim.go",
		"h.releaseInBackground(ctx, err)", "", keysFreed,
	},
	{
		"renewal ends with the caller", "internal/lease/keep.go",
		"client.life.detach(k.caller)", "k.caller", oneHolder,
	},
	{
		"records dropped", "internal/lease/record.go",
		"h.recordInBackground(ctx, r, start, err)", "_ = start", workRecorded,
	},
	{
		"no priority for Begun", "internal/dispatch/shard.go",
		"case c.Priority == Begun:", "case false:", workRecorded,
	},
	{
		"no window", "internal/dispatch/window.go",
		"return float64(w.calls) < w.size", "return true", locksKept,
	},
	{
		"writes not limited by bytes", "internal/dispatch/bulk.go",
		"return b.limit - b.inFlight", "return 1 << 30", locksKept,
	},
	{
		"wait for the link counts against the timeout", "internal/dispatch/bulk.go",
		"if c.ended || waited <= 0 {", "if true {", workRecorded,
	},
	{
		"waiting record names an old claim", "internal/lease/record.go",
		"op.LatestOld = h.noteRecordSent", "", sentOnce,
	},
	{
		"duplicates answered wrongly", "internal/dispatch/duplicates.go",
		"op.Current = bytes.Clone(first.Current)", "op.Current = bytes.Clone(op.Value)", oneHolder,
	},
	{
		"token spent without a nonce", "token.go",
		"record.Used(record.NewNonce())", "record.Used(record.Nonce{})", oneTokenUse,
	},
	{
		"no trail", "transition.go",
		"slices.Contains(current.Trail, t.id)", "slices.Index(current.Trail, t.id) == 0", oneStepWinner,
	},
	{
		"fence not from the store", "internal/lease/fence.go",
		"return l.keepFirstFence(fence), nil", "return l.keepFirstFence(uint64(l.holds[0].lastHorizon()) + 0*fence), nil", risingFences,
	},
	{
		"step runs before it is stored as begun", "internal/journal/step.go",
		"err = j.save(ctx, changes)", "_ = changes", stepsKept,
	},
	{
		"stale holder takes the journal back", "internal/journal/journal.go",
		"if !j.frame.Owns(current) {", "if current == nil {", stepsKept,
	},
	{
		"two values of a journal have the same head", "internal/journal/journal.go",
		"j.writes++", "", stepsKept,
	},
	{
		"journal not tied to its fingerprint", "internal/journal/open.go",
		"!found.Fingerprint.Matches(o.Fingerprint)", "false", oneRequest,
	},
	{
		"wrong request's claim taken for a mismatch", "do.go",
		"r.Tag == record.Claim && s.Resumable:", "false:", oneRequest,
	},
	{
		"batch kept for too long", "internal/lease/keep.go",
		"return time.Until(soonest)", "return time.Until(soonest) + time.Duration(min(len(k.leases)-1, 1))*k.oldest.terms.TTL/2", oneHolder,
	},
	{
		"batch's failed records dropped", "internal/lease/endall.go",
		"errs[i] = h.record(ctx, r)", "errs[i] = nil", workRecorded,
	},
	{
		"move: previous lease not kept", "internal/lease/keep.go",
		"k.leases = leases",
		`k.leases = leases
		if len(leases) == 1 && len(leases[0].holds) == 2 {
			leases[0].holds[PreviousStore].furthest = 1000 * time.Hour // so it is neither renewed nor watched
		}`, oneHolder,
	},
	{
		"move: aged win in the previous store", "internal/lease/move.go",
		"for i, store := range c.stores {",
		`for _, l := range leases {
			l.holds[PreviousStore].furthest += l.terms.TTL * 2 / 3
		}
		for i, store := range c.stores {`, oneHolder,
	},
	{
		"move: loser keeps the previous claim", "internal/lease/move.go",
		"if len(unwanted) > 0 {", "if false {", keysFreed,
	},
	{
		"move: result recorded in one store", "internal/lease/record.go",
		"if errors.Is(err, errSuperseded) {", "if h.store.isPrevious {", workRecorded,
	},
	{
		"move: token spent in one store", "token.go",
		"isSpent = true", "return nil", oneTokenUse,
	},
	{
		"move: step won in the previous store alone", "transition_move.go",
		"return s.writeNewStore(ctx, dispatch.Replace(s.key, s.standing, s.previousValue, retention))", "s.standing = s.previousValue; return nil", oneStepWinner,
	},
	{
		"move: journals not merged", "internal/journal/merge.go",
		"merged.Steps = AddSteps(merged.Steps, next.Steps, 0)", "", stepsKept,
	},
	{
		"move: journal written to the previous store first", "internal/journal/journal.go",
		"for _, c := range j.copies {", "for _, c := range slices.Backward(j.copies) {", stepsKept,
	},
}

// plant returns the path of the bug's file, and its source with the bug in it.
func (b bug) plant(t *testing.T) (path, source string) {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("..", "..", b.file))
	if err != nil {
		t.Fatal(err)
	}
	original, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if n := strings.Count(string(original), b.old); n != 1 {
		t.Fatalf("%s has %q %d times, and must have it once; update the bug, and run make sim-bugs", b.file, b.old, n)
	}
	return path, strings.Replace(string(original), b.old, b.new, 1)
}

func TestBugsStillFitTheSource(t *testing.T) {
	for _, b := range slices.Concat(bugs, taskBugs) {
		t.Run(b.name, func(t *testing.T) { b.plant(t) })
	}
}

var failedSeed = regexp.MustCompile(`seed \d+ violates .*`)

// A bug counts as caught only by its own check, and on a seed that passes without it.
func TestBugsAreCaught(t *testing.T) {
	if !*plantsBugs {
		t.Skip("it builds the engine once for each bug; run make sim-bugs")
	}
	ofCalls.catch(t, bugs, 400)
	ofTasks.catch(t, taskBugs, 2000)
}

// catch tries up to maxSeeds for each bug.
func (sim *simulation) catch(t *testing.T, planted []bug, maxSeeds uint64) {
	for _, b := range planted {
		t.Run(b.name, func(t *testing.T) {
			binary := b.build(t)
			for seed := *firstSeed; seed < *firstSeed+maxSeeds; seed++ {
				// It exits with an error if the bug is caught, and the output says how.
				out, _ := exec.Command(binary, "-test.run="+sim.test, "-seeds=1", fmt.Sprint("-seed=", seed)).CombinedOutput()
				verdict := failedSeed.Find(out)
				if bytes.Contains(verdict, []byte(b.caughtBy)) && len(sim.run(t, seed, false).violations) == 0 {
					t.Logf("%s", verdict)
					return
				}
			}
			t.Errorf("none of %d seeds violates %q", maxSeeds, b.caughtBy)
		})
	}
}

// build returns a test binary of this package that has the bug. No source file is changed.
func (b bug) build(t *testing.T) (binary string) {
	t.Helper()
	dir := t.TempDir()
	write := func(name string, content []byte) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	path, source := b.plant(t)
	overlay, err := json.Marshal(map[string]any{"Replace": map[string]string{path: write("bug.go", []byte(source))}})
	if err != nil {
		t.Fatal(err)
	}
	binary = filepath.Join(dir, "sim.test")
	if out, err := exec.Command("go", "test", "-c", "-vet=off", "-overlay", write("overlay.json", overlay), "-o", binary).CombinedOutput(); err != nil {
		t.Fatalf("the bug does not build: %v\n%s", err, out)
	}
	return binary
}
