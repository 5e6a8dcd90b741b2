package brokertest

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/mqtest"
)

// ConfigOf returns a quiet Config whose attempts run out quickly.
func ConfigOf[M any](name string, deadLetter func(context.Context, M, mq.Failure) error) mq.Config[M] {
	return mq.Config[M]{Name: name, DeadLetter: deadLetter, MaxAttempts: 3, Backoff: 50 * time.Millisecond, Logger: slog.New(slog.DiscardHandler)}
}

// Messages returns a message for each id, with that as its body too.
func Messages(ids ...string) (messages []mqtest.Message) {
	for _, id := range ids {
		messages = append(messages, mqtest.Message{ID: id, Body: id})
	}
	return messages
}

// IDs returns that many ids.
func IDs(count int) (ids []string) {
	for i := range count {
		ids = append(ids, fmt.Sprint("m", i))
	}
	return ids
}

// A Tally counts runs by id.
type Tally struct {
	mu   sync.Mutex
	runs map[string]int
}

// Add is a handler that counts.
func (c *Tally) Add(_ context.Context, id string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.runs == nil {
		c.runs = map[string]int{}
	}
	c.runs[id]++
	return nil
}

// Await waits until each id has run, and fails the test if one has run twice.
func (c *Tally) Await(t *testing.T, ids ...string) {
	t.Helper()
	testserver.Eventually(t, "each message to be handled", func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, id := range ids {
			if c.runs[id] > 1 {
				t.Fatalf("%s ran %d times", id, c.runs[id])
			} else if c.runs[id] == 0 {
				return fmt.Errorf("%d of %d have run, and %s has not", len(c.runs), len(ids), id)
			}
		}
		return nil
	})
}

// awaitProgress waits until a long task is done, for as long as its progress keeps changing.
func awaitProgress(t *testing.T, what string, state func() (progress int, done bool)) {
	t.Helper()
	for before, done := state(); !done; before, done = state() {
		testserver.Eventually(t, what, func() error {
			if progress, done := state(); progress == before && !done {
				return fmt.Errorf("it is stuck at %d", progress)
			}
			return nil
		})
	}
}

// stopTimeout is far beyond any adapter's shutdown, also on a busy machine.
const stopTimeout = 90 * time.Second

// Background runs consume until stop is called, which waits for it, or the test ends.
func Background(t testing.TB, consume func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- consume(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		select {
		case err := <-result:
			if err != nil {
				t.Errorf("Consume: %v", err)
			}
		case <-time.After(stopTimeout):
			t.Errorf("Consume has not returned %v after its context ended", stopTimeout)
		}
	})
	t.Cleanup(stop)
	return stop
}
