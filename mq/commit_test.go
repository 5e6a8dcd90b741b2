package mq_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/mq"
)

// asLog makes the flow's broker a log, whose Commit returns err. The function that it returns lists the commits so far.
func (f *flow) asLog(err error) (commits func() string) {
	var told []string
	f.broker.Settle = nil
	f.broker.Commit = func(last mq.Settlement[string]) error {
		f.mu.Lock()
		defer f.mu.Unlock()
		told = append(told, last.Message)
		return err
	}
	return func() string {
		f.mu.Lock()
		defer f.mu.Unlock()
		return strings.Join(told, " ")
	}
}

// Each message runs beside all others, and the test draws which one ends next, and how.
func TestTheCommitIsAlwaysTheEndOfTheFinishedPrefix(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			count := rapid.IntRange(1, 20).Draw(t, "count")
			var (
				indexes    []int
				deliveries []mq.Delivery[int]
				results    []chan error
			)
			for i := range count {
				indexes = append(indexes, i)
				deliveries = append(deliveries, mq.Delivery[int]{Message: i, ID: strconv.Itoa(i)})
				results = append(results, make(chan error, 1))
			}
			skipped := rapid.SliceOfN(rapid.Bool(), count, count).Draw(t, "skipped")
			g, err := dedup.New(memory.New(memory.Options{}))
			if err != nil {
				t.Fatal(err)
			}
			defer g.Close()
			consumer, err := mq.New(g, func(_ context.Context, i int) error { return <-results[i] }, mq.Config[int]{
				Name: "c", Concurrency: count, Prefetch: count + 1, OrderBy: strconv.Itoa, Logger: slog.New(slog.DiscardHandler),
				Skip:       func(i int) bool { return skipped[i] },
				DeadLetter: func(context.Context, int, mq.Failure) error { return nil },
			})
			if err != nil {
				t.Fatal(err)
			}
			commits := make(chan mq.Settlement[int], count)
			stream := consumer.Open(context.Background(), mq.Broker[int]{Commit: func(last mq.Settlement[int]) error {
				commits <- last
				return nil
			}})
			stream.Add(deliveries...)

			finished, committed := append(slices.Clone(skipped), false), 0
			check := func() {
				synctest.Wait()
				for len(commits) > 0 {
					last := <-commits
					if last.Message < committed || int64(last.Message) != last.Index {
						t.Errorf("after %d messages, Commit was told %+v", committed, last)
					}
					committed = last.Message + 1
				}
				if prefix := slices.Index(finished, false); committed != prefix {
					t.Errorf("%d messages are committed, and the first %d are finished", committed, prefix)
				}
			}
			for _, i := range rapid.Permutation(indexes).Draw(t, "order") {
				check()
				if room := stream.Room(); room != 1+committed {
					t.Errorf("with %d committed there is room for %d", committed, room)
				}
				result := rapid.SampledFrom([]error{nil, nil, nil, mq.Permanent(io.EOF), io.EOF}).Draw(t, "result")
				results[i] <- result
				finished[i] = skipped[i] || result != io.EOF //nolint:errorlint // the permanent failure wraps it
			}
			check()
			stream.Close() // which hands back the messages that wait for a retry
			check()
		})
	})
}

func TestALogRunsInOrder(t *testing.T) {
	inFlow(t, func(f *flow) {
		commits := f.asLog(nil)
		f.openSingles(func(_ context.Context, one []string) error {
			if one[0] == "b1" {
				return io.EOF
			}
			return nil
		})
		f.add("a1 b1 c1")
		f.Close()
		if got := fmt.Sprint(f.batches); got != "[a1 b1]" || commits() != "a1" {
			t.Errorf("the runs were %s, and the commits %q", got, commits())
		}
	})
}

func TestAFailedCommitIsLoggedAndHoldsNothingUp(t *testing.T) {
	inFlow(t, func(f *flow) {
		var log strings.Builder
		f.config.Prefetch, f.config.Logger = 1, slog.New(slog.NewTextHandler(&log, nil))
		commits := f.asLog(io.ErrClosedPipe)
		f.openSingles(func(context.Context, []string) error { return nil })
		f.receive(delivery{}, 3)
		f.Close()
		if commits() != words(0, 3) || strings.Count(log.String(), io.ErrClosedPipe.Error()) != 3 {
			t.Errorf("the commits were %q, and the log has %q", commits(), &log)
		}
	})
}

func TestABrokerWithBothSettleAndCommitIsRefused(t *testing.T) {
	inFlow(t, func(f *flow) {
		defer func() {
			if cause := fmt.Sprint(recover()); !strings.Contains(cause, "either Settle or Commit") {
				t.Errorf("Open panicked with %s", cause)
			}
		}()
		f.broker.Commit = func(mq.Settlement[string]) error { return nil }
		f.openSingles(func(context.Context, []string) error { return nil })
	})
}
