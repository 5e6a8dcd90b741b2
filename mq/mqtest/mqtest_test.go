package mqtest

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestASoundAdapterPasses(t *testing.T) {
	for _, c := range checks[delivery]() {
		for _, isLog := range []bool{false, true} {
			if failures := failuresOf(t, c, "", isLog); failures != "" {
				t.Errorf("%s, with a log: %t: %s", c.name(), isLog, failures)
			}
		}
	}
}

func TestFlawsAreFound(t *testing.T) {
	unproven := map[string]bool{}
	for _, c := range checks[delivery]() {
		unproven[c.subject] = true
	}
	for _, test := range []struct {
		flaw         flaw
		check, cause string
	}{
		{"never acknowledges", "singles/copies", "still not acknowledged"},
		{"takes the body for the id", "singles/copies", `"twin" was done 1 times, want 2`},
		{"has a new source each time", "batches/copies", `another body" was done 1 times, want 0`},
		{"has one source for all", "singles/sources", `"in another queue" is not done`},
		{"acknowledges all at shutdown", "batches/sharing", "is not done"},
		{"ignores OrderBy", "singles/order", "has overtaken"},
		{"forgets Ordered", "singles/log_order", "out of order"},
		{"reverses what it receives", "batches/log_order", "out of order"},
		{"acknowledges all up to a message", "batches/gap", "with a later one"},
		{"ignores delays", "batches/retries", "asked for a delay"},
		{"acknowledges failures", "singles/retries", `"flaky" is not done`},
		{"does not count attempts", "singles/dead_letters", `"failing" is not a dead letter`},
		{"makes up a missing id", "singles/dead_letters", `"nameless" is not a dead letter`},
		{"keeps dead letters", "batches/dead_letters", "still not acknowledged"},
		{"acknowledges on arrival", "singles/no_dead_letters", "must not be acknowledged"},
		{"has no Fail", "singles/closed_dead_letters", "must stop with the error"},
		{"keeps dead letters", "batches/bad_run", "still not acknowledged"},
		{"acknowledges failures", "batches/hang", `"hanging" is not done`},
		{"has no heartbeats", "singles/outage", "times, want 1"},
		{"has heartbeats for one message", "batches/slow_handler", "times, want 1"},
		{"ignores the room", "singles/prefetch", "holds 128 messages"},
		{"acknowledges all at shutdown", "singles/shutdown", "a shutdown must acknowledge"},
		{"settles nothing at shutdown", "batches/shutdown", "a shutdown must acknowledge"},
		{"does not wait for handlers", "singles/shutdown", "when the adapter returned"},
		{"cancels handlers", "singles/shutdown", "when the adapter returned"},
		{"fails at shutdown", "singles/sources", "must return nil"},
		{"hangs at shutdown", "singles/shutdown", "has not returned"},
		{"makes batches of one", "batches/poison", "no batch had more than one"},
	} {
		c := checkNamed(test.check)
		if failures := failuresOf(t, c, test.flaw, c.subject == "log_order"); !strings.Contains(failures, test.cause) {
			t.Errorf("an adapter that %s gave %q in %s, want %q", test.flaw, failures, test.check, test.cause)
		}
		delete(unproven, c.subject)
	}
	if len(unproven) > 0 {
		t.Errorf("no flaw shows that these checks can fail: %v", unproven)
	}
}

func TestAnAdapterThatCannotStartFailsWithItsOwnCause(t *testing.T) {
	if failures := failuresOf(t, checks[delivery]()[0], "gives up", false); !strings.HasPrefix(failures, "the adapter returned before") {
		t.Errorf("the failures are %q", failures)
	}
}

func checkNamed(name string) check[delivery] {
	all := checks[delivery]()
	return all[slices.IndexFunc(all, func(c check[delivery]) bool { return c.name() == name })]
}

// failuresOf runs a check of the adapter that has a stream.
func failuresOf(t *testing.T, c check[delivery], f flaw, isLog bool) string {
	return runCheck(t, c, Config[delivery]{Ordered: isLog}, func() Queue[delivery] { return newQueue(f, isLog) })
}

// runCheck runs a check on a clock that does not wait, and returns what it has reported.
func runCheck(t *testing.T, c check[delivery], config Config[delivery], newQueue func() Queue[delivery]) string {
	config.Body = func(d delivery) string { return d.Body }
	config.AckWait = ackWait
	var failures list
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		w, ended := &witness{TB: t, ctx: ctx, failures: &failures}, make(chan struct{})
		go func() {
			defer close(ended)
			c.run(w, config, newQueue)
		}()
		<-ended
		cancel()
		for _, cleanup := range slices.Backward(w.cleanups) {
			cleanup()
		}
		time.Sleep(2 * waitLimit) // for what a flawed adapter has left running
	})
	return strings.Join(failures.all(), "\n")
}

// A witness notes a check's failures instead of failing the test.
type witness struct {
	testing.TB
	ctx      context.Context
	failures *list
	cleanups []func()
}

func (w *witness) Context() context.Context          { return w.ctx }
func (w *witness) Cleanup(cleanup func())            { w.cleanups = append(w.cleanups, cleanup) }
func (w *witness) FailNow()                          { runtime.Goexit() }
func (w *witness) Skip(...any)                       { runtime.Goexit() }
func (w *witness) Errorf(format string, args ...any) { w.failures.add(fmt.Sprintf(format, args...)) }

func (w *witness) Fatalf(format string, args ...any) {
	w.Errorf(format, args...)
	runtime.Goexit()
}
