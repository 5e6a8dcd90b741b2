package mq_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/intent"
)

func TestMain(m *testing.M) { storetest.Main(m) }

var must, errOf = storetest.Must, storetest.ErrOf

type delivery = mq.Delivery[string]

var order = delivery{Message: "tea", Source: "orders", ID: "7"}

// A line is a consumer on synctest's time, which notes its runs and dead letters.
type line struct {
	*testing.T
	store   *memory.Store
	g       *dedup.Guard
	deduper mq.Deduper
	config  mq.Config[string]
	work    func(context.Context) error
	runs    atomic.Int64
	dead    []mq.Failure
	log     bytes.Buffer
}

func onLine(t *testing.T, test func(l *line)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		l := &line{T: t, store: memory.New(memory.Options{}), work: storetest.Nothing}
		t.Cleanup(func() { _ = l.store.Close() })
		l.g = storetest.New(t, l.store)
		l.deduper = l.g
		l.config = mq.Config[string]{Name: "billing", Logger: slog.New(slog.NewTextHandler(&l.log, nil))}
		l.config.DeadLetter = func(_ context.Context, _ string, f mq.Failure) error {
			l.dead = append(l.dead, f)
			return nil
		}
		test(l)
	})
}

func (l *line) consumer() *mq.Consumer[string] {
	c, err := mq.New(l.deduper, func(ctx context.Context, _ string) error {
		l.runs.Add(1)
		return l.work(ctx)
	}, l.config)
	must(l, err)
	return c
}

// want shuts down after an hour.
func (l *line) want(d delivery, action mq.Action, runs int64) mq.Verdict {
	l.Helper()
	ctx, cancel := context.WithTimeout(l.Context(), time.Hour)
	defer cancel()
	v := l.consumer().Process(ctx, d)
	if got := l.runs.Swap(0); v.Action != action || (got != runs && runs >= 0) {
		l.Errorf("action %d after %d runs, want %d after %d", v.Action, got, action, runs)
	}
	return v
}

func fails(err error) func(context.Context) error { return func(context.Context) error { return err } }

func TestProcessWithOrderByRetriesInPlace(t *testing.T) {
	onLine(t, func(l *line) {
		l.config.OrderBy, l.config.MaxAttempts, l.work = byLetter, 3, fails(io.EOF)
		l.want(delivery{Message: "a1", ID: "a1", Attempt: 1}, mq.DeadLettered, 3)
	})
}

// The key is format version 1. Never change it to make a test pass.
func TestKeyIsNameSourceAndID(t *testing.T) {
	onLine(t, func(l *line) {
		must(l, errOf(l.g.Once(l.Context(), "2:mq,7:billing,6:orders,1:7,", storetest.Nothing)))
		l.want(order, mq.Ack, 0)
		l.want(delivery{Source: "orders", ID: "8"}, mq.Ack, 1)
		l.want(delivery{Source: "refunds", ID: "7"}, mq.Ack, 1)
		l.config.ID = func(message string) string { return message }
		l.want(delivery{Message: "8", Source: "orders", ID: "9"}, mq.Ack, 0)
		l.config.Name = "mail"
		l.want(delivery{Message: "8", Source: "orders"}, mq.Ack, 1)
	})
}

func TestEveryFailureIsRetriedAndThenADeadLetter(t *testing.T) {
	for _, work := range []func(context.Context) error{
		fails(io.EOF), fails(dedup.ErrDuplicate), fails(dedup.ErrInFlight), fails(dedup.ErrUnavailable), fails(context.Canceled),
		func(context.Context) error { panic("oops") },
		func(context.Context) error { runtime.Goexit(); return nil },
	} {
		onLine(t, func(l *line) {
			l.work = work
			began := time.Now()
			l.want(order, mq.DeadLettered, 10)
			if took := time.Since(began); took < 40*time.Second || took > 82*time.Second || len(l.dead) != 1 || l.dead[0].ID != order.ID {
				l.Errorf("after %v, the dead letters are %v", took, l.dead)
			}
			l.work = storetest.Nothing
			l.want(order, mq.Ack, 1)
		})
	}
}

func TestBrokerThatCountsAttempts(t *testing.T) {
	onLine(t, func(l *line) {
		l.work, l.config.MaxAttempts = fails(io.EOF), 100
		d := order
		for attempt, longest := range map[int]time.Duration{1: 200 * time.Millisecond, 3: 800 * time.Millisecond, 99: 30 * time.Second} {
			d.Attempt = attempt
			if v := l.want(d, mq.Redeliver, 1); v.Delay < longest/2 || v.Delay > longest {
				l.Errorf("after attempt %d the delay is %v", attempt, v.Delay)
			}
		}
		d.Attempt, d.Last = 5, true
		l.want(d, mq.DeadLettered, 1)
	})
}

func TestHopelessMessages(t *testing.T) {
	onLine(t, func(l *line) {
		l.work = fails(fmt.Errorf("parsing: %w", mq.Permanent(io.EOF)))
		l.want(order, mq.DeadLettered, 1)
		l.want(delivery{}, mq.DeadLettered, 0)
		l.want(delivery{ID: strings.Repeat("7", dedup.MaxKey)}, mq.DeadLettered, 0)
		l.config.ID = func(string) string { panic("bad\npayload") }
		l.want(order, mq.DeadLettered, 0)
		if !errors.Is(l.dead[0].Err, io.EOF) || !errors.Is(l.dead[1].Err, mq.ErrNoID) || !strings.Contains(l.dead[3].Summary(), `bad\npayload`) || mq.Permanent(nil) != nil {
			l.Errorf("the dead letters are %.200v", l.dead)
		}
	})
}

func TestNothingIsDroppedWithoutASafeDeadLetter(t *testing.T) {
	for cause, deadLetter := range map[string]func(context.Context, string, mq.Failure) error{
		"for want of a DeadLetter": nil,
		"could not be made":        func(context.Context, string, mq.Failure) error { return io.EOF },
	} {
		for _, d := range []delivery{order, {ID: "7", Attempt: 5, Last: true}} {
			onLine(t, func(l *line) {
				l.work, l.config.DeadLetter = fails(mq.Permanent(io.EOF)), deadLetter
				began := time.Now()
				l.want(d, mq.Redeliver, -1)
				held, leftToTheBroker := time.Since(began) >= time.Hour, d.Last && deadLetter == nil
				if logged := strings.Count(l.log.String(), cause); logged == 0 || logged > 250 || held == leftToTheBroker {
					l.Errorf("it was held for %v, and logged %d times", time.Since(began), logged)
				}
			})
		}
	}
}

func TestNoDeadLetterBeginsAfterShutdown(t *testing.T) {
	onLine(t, func(l *line) {
		ctx, cancel := context.WithCancel(l.Context())
		cancel()
		if v := l.consumer().Process(ctx, delivery{}); v.Action != mq.Redeliver || len(l.dead) > 0 {
			l.Errorf("action %d, and the dead letters %v", v.Action, l.dead)
		}
	})
}

func TestShutdownDuringTheLastDelivery(t *testing.T) {
	onLine(t, func(l *line) {
		must(l, l.store.Close())
		last := delivery{ID: "7", Attempt: 5, Last: true}
		l.want(last, mq.DeadLettered, 0)
		l.config.DeadLetter = nil
		l.want(last, mq.Redeliver, 0)
		if strings.Count(l.log.String(), "last delivery") != 2 {
			l.Errorf("log: %s", &l.log)
		}
	})
}

func TestShutdownGivesADeadLetterLittleTime(t *testing.T) {
	for name, test := range map[string]struct {
		delivery
		want time.Duration
	}{
		"retried in place":            {order, 5 * time.Second},
		"the last":                    {delivery{ID: "7", Last: true}, 10 * time.Second},
		"the last of several counted": {delivery{ID: "7", Attempt: 5, Last: true}, 10 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			onLine(t, func(l *line) {
				ctx, stop := context.WithCancel(l.Context())
				defer stop()
				calls, began := 0, time.Now()
				l.work = fails(mq.Permanent(io.EOF))
				l.config.DeadLetter = func(ctx context.Context, _ string, _ mq.Failure) error {
					calls++
					stop()
					<-ctx.Done()
					return ctx.Err()
				}
				v := l.consumer().Process(ctx, test.delivery)
				if took := time.Since(began); v.Action != mq.Redeliver || took != test.want || calls != 1 {
					l.Errorf("action %d after %v and %d calls", v.Action, took, calls)
				}
			})
		})
	}
}

func TestALastDeliveryGetsAFinalDeadLetterAfterAnOldFailure(t *testing.T) {
	onLine(t, func(l *line) {
		began := time.Now()
		l.work, l.config.Backoff = fails(io.EOF), 24*time.Hour
		l.config.DeadLetter = func(context.Context, string, mq.Failure) error {
			if time.Since(began) < time.Minute {
				return io.EOF
			}
			return nil
		}
		l.want(delivery{ID: "7", Attempt: 5, Last: true}, mq.DeadLettered, 1)
	})
}

func TestALastDeliveryStillRunsAtShutdown(t *testing.T) {
	onLine(t, func(l *line) {
		ctx, cancel := context.WithCancel(l.Context())
		cancel()
		if v := l.consumer().Process(ctx, delivery{ID: "7", Attempt: 1, Last: true}); v.Action != mq.Ack || l.runs.Load() != 1 {
			l.Errorf("action %d after %d runs", v.Action, l.runs.Load())
		}
	})
}

func TestALostLeaseUsesUpNoAttempt(t *testing.T) {
	onLine(t, func(l *line) {
		l.work = func(ctx context.Context) error {
			if l.runs.Load() == 1 {
				must(l, l.store.Close())
			}
			<-ctx.Done()
			return ctx.Err()
		}
		l.want(delivery{ID: "7", Attempt: 1}, mq.Redeliver, 1)
		if strings.Contains(l.log.String(), "handler failed") {
			l.Errorf("log: %s", &l.log)
		}
	})
}

// unheeding hides the end of the work's context, as when a handler fails before that has reached it.
type unheeding struct{ *dedup.Guard }

func (u unheeding) Once(ctx context.Context, key string, fn func(context.Context) error, _ ...dedup.CallOption) (bool, error) {
	return u.Guard.Once(ctx, key, func(ctx context.Context) error { return fn(context.WithoutCancel(ctx)) })
}

// losesFirstLease cancels the first run as a Guard does in an outage.
type losesFirstLease struct {
	*dedup.Guard
	lost atomic.Bool
}

func (l *losesFirstLease) Once(ctx context.Context, key string, fn func(context.Context) error, _ ...dedup.CallOption) (bool, error) {
	return l.Guard.Once(ctx, key, func(ctx context.Context) error {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		if !l.lost.Swap(true) {
			cancel(dedup.ErrLeaseLost)
		}
		return fn(ctx)
	})
}

func TestClosingTheGuardUsesUpNoAttempt(t *testing.T) {
	closeAndWait := func(ctx context.Context, l *line) error {
		go l.g.Close()
		<-ctx.Done()
		return ctx.Err()
	}
	for name, test := range map[string]func(l *line){
		"the handler is cancelled": func(l *line) {
			l.work = func(ctx context.Context) error { return closeAndWait(ctx, l) }
		},
		"the handler's own call is refused": func(l *line) {
			l.deduper, l.work = unheeding{l.g}, func(ctx context.Context) error {
				go l.g.Close()
				synctest.Wait()
				return l.g.Ping(ctx)
			}
		},
		"the run before it lost its lease": func(l *line) {
			l.deduper, l.work = &losesFirstLease{Guard: l.g}, func(ctx context.Context) error {
				if l.runs.Load() == 1 {
					return ctx.Err()
				}
				return closeAndWait(ctx, l)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onLine(t, func(l *line) {
				l.config.MaxAttempts = 1
				test(l)
				l.want(order, mq.Redeliver, -1)
				if len(l.dead) > 0 {
					l.Errorf("the dead letters are %v", l.dead)
				}
			})
		})
	}
}

func TestAHandlerThatUsesAnotherClosedGuardStillFails(t *testing.T) {
	onLine(t, func(l *line) {
		other := storetest.New(l.T, l.store)
		must(l, other.Close())
		l.work = other.Ping
		l.want(order, mq.DeadLettered, -1)
	})
}

func TestTheHandlersDelayIsKept(t *testing.T) {
	after := func(delay time.Duration, err error) error {
		var asked intent.Intent
		_ = asked.RetryAfter(delay)
		return asked.Result(err)
	}
	onLine(t, func(l *line) {
		d := delivery{ID: "7", Attempt: 1}
		l.work = fails(after(time.Hour, nil))
		if v := l.want(d, mq.Redeliver, 1); v.Delay != time.Hour {
			l.Errorf("the delay is %v", v.Delay)
		}
		l.work = fails(after(-time.Hour, nil))
		if v := l.want(d, mq.Redeliver, 1); v.Delay < 100*time.Millisecond {
			l.Errorf("the delay is %v, under the backoff", v.Delay)
		}
		l.work = fails(after(time.Hour, mq.Permanent(io.EOF)))
		l.want(d, mq.DeadLettered, 1)
		l.config.DeadLetter = nil
		if v := l.want(d, mq.Redeliver, 1); v.Delay != time.Hour {
			l.Errorf("with no DeadLetter, the delay is %v", v.Delay)
		}
		l.deduper, l.work = &losesFirstLease{Guard: l.g}, fails(after(time.Hour, nil))
		if v := l.want(d, mq.Redeliver, 1); v.Delay != time.Hour {
			l.Errorf("after a lost lease, the delay is %v", v.Delay)
		}
	})
}

func TestSummaryFitsAHeader(t *testing.T) {
	if line := (mq.Failure{Err: errors.New(strings.Repeat("重", 600))}).Summary(); len(line) > 500 || !utf8.ValidString(line) {
		t.Errorf("%d bytes: %q", len(line), line)
	}
}

// doubtful fails as an inbox does whose commit gets no answer.
type doubtful struct {
	*dedup.Guard
	commit error // what became of it
}

func (d doubtful) Once(ctx context.Context, key string, fn func(context.Context) error, _ ...dedup.CallOption) (bool, error) {
	ran, err := d.Guard.Once(ctx, key, func(ctx context.Context) error { return errors.Join(fn(ctx), d.commit) })
	if ran {
		err = dedup.ErrUnknownOutcome
	}
	return ran, err
}

func TestCommitInDoubtOnTheLastDelivery(t *testing.T) {
	for action, commit := range map[mq.Action]error{mq.Ack: nil, mq.DeadLettered: io.EOF} {
		onLine(t, func(l *line) {
			l.deduper = doubtful{l.g, commit}
			l.want(delivery{ID: "7", Attempt: 1, Last: true}, action, 1)
		})
	}
}

func TestHoldsWhileInFlightElsewhere(t *testing.T) {
	for runs, outcome := range []error{nil, io.EOF} {
		onLine(t, func(l *line) {
			go func() {
				_, _ = l.g.Once(l.Context(), dedup.Key("mq", "billing", "orders", "7"), func(context.Context) error {
					time.Sleep(30 * time.Minute)
					return outcome
				})
			}()
			synctest.Wait()
			l.want(delivery{Source: "orders", ID: "7", Attempt: 1}, mq.Ack, int64(runs))
		})
	}
}

func TestAHandlerThatOutlastsTheHourHasNoSecondRun(t *testing.T) {
	onLine(t, func(l *line) {
		l.work = func(context.Context) error {
			time.Sleep(90 * time.Minute)
			return nil
		}
		first := make(chan mq.Verdict)
		go func() { first <- l.consumer().Process(l.Context(), order) }()
		time.Sleep(70 * time.Minute)
		l.want(order, mq.Ack, 1) // a redelivery, which waits for the first run
		if v := <-first; v.Action != mq.Ack {
			l.Errorf("the first delivery got the action %d", v.Action)
		}
	})
}

func TestOutage(t *testing.T) {
	onLine(t, func(l *line) {
		l.work = func(context.Context) error { return l.store.Close() }
		l.want(order, mq.Ack, 1) // it succeeded, though that is not recorded
		l.want(delivery{ID: "8", Attempt: 1}, mq.Redeliver, 0)
		if len(l.dead) > 0 || strings.Count(l.log.String(), "holding a message") != 1 {
			l.Errorf("dead letters: %v; log: %s", l.dead, &l.log)
		}
	})
}

func TestProcessSharesTheBound(t *testing.T) {
	onLine(t, func(l *line) {
		l.config.Concurrency, l.work = 2, func(context.Context) error { time.Sleep(time.Minute); return nil }
		c := l.consumer()
		var wg sync.WaitGroup
		for i := range 5 {
			wg.Go(func() { c.Process(l.Context(), delivery{ID: fmt.Sprint(i)}) })
		}
		synctest.Wait()
		if l.runs.Load() != 2 {
			l.Errorf("%d run at once", l.runs.Load())
		}
		wg.Wait()
	})
}

func TestWrongConfig(t *testing.T) {
	for cause, config := range map[string]mq.Config[string]{
		"Name is empty":   {},
		"negative":        {Name: "c", Concurrency: -1},
		"over MaxBackoff": {Name: "c", Backoff: 2, MaxBackoff: 1},
	} {
		_, err := mq.New(storetest.Open(t, "memory://"), func(context.Context, string) error { return nil }, config)
		if !errors.Is(err, dedup.ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("New = %v, want %q", err, cause)
		}
	}
}
