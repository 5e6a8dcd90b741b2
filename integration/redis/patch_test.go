package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// stepSize is enough for one result to make the next write a patch.
const stepSize = 4000

var errLater = errors.New("try again later")

// largeSteps counts the runs of its steps, and checks their results.
type largeSteps struct{ runs int }

// step runs during inside the step, unless that is nil.
func (l *largeSteps) step(ctx context.Context, i int, during func() error) error {
	want := bytes.Repeat([]byte{byte(i)}, stepSize)
	got, err := dedup.Step(ctx, fmt.Sprint(i), func(context.Context, dedup.StepInfo) ([]byte, error) {
		l.runs++
		if during != nil {
			return want, during()
		}
		return want, nil
	})
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("step %d has the result %.20q", i, got)
	}
	return err
}

func (l *largeSteps) inOrder(ctx context.Context, from, to int) (err error) {
	for i := from; i < to && err == nil; i++ {
		err = l.step(ctx, i, nil)
	}
	return err
}

// lastFirst begins all the steps, and then finishes them in reverse.
func (l *largeSteps) lastFirst(ctx context.Context, from, to int) error {
	if from == to {
		return nil
	}
	return l.step(ctx, from, func() error { return l.lastFirst(ctx, from+1, to) })
}

// withSteps has the two kinds of call that have steps. Each function returns one that makes an attempt.
var withSteps = map[string]func(t *testing.T, g *dedup.Guard, key string, work func(context.Context) error) func() error{
	"Resumable": func(t *testing.T, g *dedup.Guard, key string, work func(context.Context) error) func() error {
		return func() error { return storetest.ErrOf(g.Once(t.Context(), key, work, dedup.Resumable())) }
	},
	"Task": func(t *testing.T, g *dedup.Guard, key string, work func(context.Context) error) func() error {
		task, err := dedup.NewTask(g, key, func(ctx context.Context, _ string) (bool, error) { return true, work(ctx) })
		storetest.Must(t, err)
		return func() error { return storetest.ErrOf(task.Do(t.Context(), key, strings.Repeat("i", taskInput))) }
	},
}

const taskInput = 16 << 10

func TestTheBytesOfStepsGrowWithTheirResults(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		opts          testserver.Options
		user          string
		writesInPlace bool
	}{
		"plain":                    {writesInPlace: true},
		"evicting":                 {opts: evicting(), writesInPlace: true},
		"ACL with ranges":          {testserver.Options{Config: []string{aclUser + aclForTasks + aclForPatches}}, "app:app-secret@", true},
		"ACL without ranges":       {testserver.Options{Config: []string{aclUser + aclForTasks}}, "app:app-secret@", false},
		"ACL with all but one":     {testserver.Options{Config: []string{aclUser + aclForTasks + aclForPatches + " -setrange"}}, "app:app-secret@", false},
		"evicting, without ranges": {evicting(aclUser + aclForEviction + aclForTasks), "app:app-secret@", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, c.opts)
			g := storetest.Open(t, "redis://"+c.user+server.Addr)
			for kind, prepare := range withSteps {
				for order, run := range map[string]func(*largeSteps, context.Context, int, int) error{
					"in order": (*largeSteps).inOrder, "last first": (*largeSteps).lastFirst,
				} {
					for _, count := range []int{10, 100} {
						key := fmt.Sprint(kind, ", ", count, " steps ", order)
						sentBefore, receivedBefore := server.Stat("total_net_input_bytes"), server.Stat("total_net_output_bytes")
						storetest.Must(t, prepare(t, g, key, func(ctx context.Context) error { return run(new(largeSteps), ctx, 0, count) })())
						sent, received := server.Stat("total_net_input_bytes")-sentBefore, server.Stat("total_net_output_bytes")-receivedBefore

						// Each of a step's two writes has a script, which is longest on a server that evicts. To create a task and take it over sends its input three times.
						// What is received is mostly INFO.
						const script, rest = 3000, 3*taskInput + 20_000
						if sent > count*(stepSize+2*script)+rest || received > 150_000 {
							t.Errorf("%s: %d bytes were sent, and %d received", key, sent, received)
						}
					}
				}
			}
			stats := server.Do("info", "commandstats").(string)
			if wrote := strings.Contains(stats, "cmdstat_setrange:") && !strings.Contains(stats, "cmdstat_setrange:calls=0"); wrote != c.writesInPlace {
				t.Errorf("the server has run these commands: %s", stats)
			}
		})
	}
}

// Under this ACL the server copies a journal for each patch, and a renewal waits behind all the patches that have been sent.
func TestFewPatchesOfLargeJournalsAreSentAtOnce(t *testing.T) {
	t.Parallel()
	const calls = 40
	server := testserver.StartRedis(t, testserver.Options{Config: []string{aclUser}})
	proxy := testserver.NewProxy(t, server.Addr)
	var most atomic.Int64
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		patches := int64(bytes.Count(request, []byte("'GETRANGE'")))
		for seen := most.Load(); patches > seen; seen = most.Load() {
			most.CompareAndSwap(seen, patches)
		}
		return request
	})
	g := storetest.Open(t, "redis://app:app-secret@"+proxy.Addr+"?timeout=1m")
	var haveLargeStep sync.WaitGroup
	haveLargeStep.Add(calls)
	storetest.InBulk(t, calls, func(i int) error {
		return withSteps["Resumable"](t, g, fmt.Sprint(i), func(ctx context.Context) error {
			_, err := dedup.Step(ctx, "large", func(context.Context, dedup.StepInfo) ([]byte, error) { return make([]byte, 450<<10), nil })
			haveLargeStep.Done()
			haveLargeStep.Wait()
			return errors.Join(err, new(largeSteps).step(ctx, 0, nil))
		})()
	})
	if got := most.Load(); got < 1 || got > 2 {
		t.Errorf("one request had %d patches, want the 1 or 2 whose values make up a batch", got)
	}
}

// resumesAfter runs two attempts at four steps, and checks that each has run once. The fault comes between two steps of the first.
func resumesAfter(t *testing.T, g *dedup.Guard, fault, repair func()) {
	t.Helper()
	for kind, prepare := range withSteps {
		steps, attempts := new(largeSteps), 0
		attempt := prepare(t, g, kind, func(ctx context.Context) error {
			attempts++
			if attempts > 1 {
				return steps.inOrder(ctx, 0, 4)
			}
			storetest.Must(t, steps.inOrder(ctx, 0, 2))
			fault()
			storetest.Must(t, steps.lastFirst(ctx, 2, 4))
			// This shrinks the value.
			_, err := dedup.Step(ctx, "undone", func(context.Context, dedup.StepInfo) (int, error) { return 0, dedup.NoEffect(errLater) })
			return err
		})
		if err := attempt(); !errors.Is(err, errLater) {
			t.Fatalf("%s: the first attempt gave %v", kind, err)
		}
		repair()
		testserver.Eventually(t, "the second attempt", attempt)
		if steps.runs != 4 {
			t.Errorf("%s: four steps ran %d times", kind, steps.runs)
		}
	}
}

func TestPatchedStepsSurviveACrash(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	crash := func() { restart(server) }
	resumesAfter(t, storetest.Open(t, "redis://"+server.Addr+"?timeout=1m&lease=1h"), crash, crash)
}

func TestARemovedJournalIsNotRestored(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	g := storetest.Open(t, "redis://"+server.Addr+"?timeout=1m")
	attempt := withSteps["Resumable"](t, g, "k", func(ctx context.Context) error { return new(largeSteps).inOrder(ctx, 0, 2) })
	storetest.Must(t, attempt())
	restart(server)
	testserver.Eventually(t, "the replay", attempt)
	if keys := server.Do("keys", "dedup:j:*").([]any); len(keys) > 0 {
		t.Errorf("the server has %v", keys)
	}
}

func TestPatchedStepsGoOnOnAFullServer(t *testing.T) {
	onBothAges(t, func(t *testing.T, server *testserver.Redis, addr string) {
		fill := func() { server.Do("config", "set", "maxmemory", 1) }
		empty := func() { server.Do("config", "set", "maxmemory", 0) }
		resumesAfter(t, storetest.Open(t, "redis://"+addr), fill, empty)
	})
}

func TestPatchedStepsGoOnWhenTheirRepliesAreLost(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	proxy := testserver.NewProxy(t, server.Addr)
	var isLossy atomic.Bool
	var lost atomic.Int64
	proxy.FilterReplies(func(c *testserver.Conn, reply []byte) []byte {
		if !isLossy.Load() || string(reply) != ":1\r\n" { // which says that a script has written
			return reply
		}
		lost.Add(1)
		c.Cut()
		return nil
	})
	resumesAfter(t, storetest.Open(t, "redis://"+proxy.Addr), func() { isLossy.Store(true) }, func() { isLossy.Store(false) })
	if lost.Load() < 12 {
		t.Errorf("only %d replies were lost", lost.Load())
	}
}

func TestWithoutItsReplicaAPatchedTaskBeginsNoStep(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	g := storetest.Open(t, "redis://"+primary.Addr+"?timeout=3s")
	testserver.Eventually(t, "the replica", func() error { return g.Ping(t.Context()) })
	steps := new(largeSteps)
	_ = withSteps["Task"](t, g, "k", func(ctx context.Context) error {
		storetest.Must(t, steps.step(ctx, 0, nil))
		replica.Freeze()
		defer replica.Thaw()
		return steps.step(ctx, 1, nil)
	})()
	if steps.runs != 1 {
		t.Errorf("%d steps ran, and the replica knew of one", steps.runs)
	}
}

// Redis doubles the room of a string that grows in place, and a closed task stays for the whole retention.
func TestAClosedTaskTakesNoMoreMemoryThanItsValue(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	g := storetest.Open(t, "redis://"+server.Addr)
	storetest.Must(t, withSteps["Task"](t, g, "k", func(context.Context) error { return nil })())
	var checked int
	for _, key := range server.Do("keys", "*").([]any) {
		if server.Do("type", key) != "string" || server.Do("strlen", key).(int64) < taskInput {
			continue
		}
		checked++
		if used := server.Do("memory", "usage", key).(int64); used > taskInput*3/2 {
			t.Errorf("a task with an input of %d bytes takes %d", taskInput, used)
		}
	}
	if checked != 1 {
		t.Errorf("the server has %d large values", checked)
	}
}

func TestAPatchKeepsItsJournalsExpiryInTheIndex(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	g := storetest.Open(t, "redis://"+server.Addr)
	steps := new(largeSteps)
	err := withSteps["Resumable"](t, g, "k", func(ctx context.Context) error {
		storetest.Must(t, steps.step(ctx, 0, nil))
		awaitProtection(t, server)
		journal := server.Do("keys", "dedup:j:*").([]any)[0]
		server.Do("pexpire", journal, 3_600_000) // as if it were written before the server began to evict
		storetest.Must(t, steps.step(ctx, 1, nil))
		if ttl := server.Do("pttl", journal); ttl != int64(-1) {
			t.Errorf("the journal has a TTL of %v ms, so the server may evict it", ttl)
		}
		server.Do("zadd", "dedup:expiries{3560}", 1, journal)
		return steps.step(ctx, 2, nil)
	})()
	if !errors.Is(err, dedup.ErrUnavailable) || steps.runs != 2 {
		t.Errorf("with a journal that has expired, the call gave %v after %d steps", err, steps.runs)
	}
}
