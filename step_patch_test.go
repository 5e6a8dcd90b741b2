package dedup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
)

// A stepModel makes steps, and says what the store must have after each write.
type stepModel struct {
	t      *rapid.T
	stored func() []byte
	encode func(stored []byte, steps []record.Step) []byte // the whole value that has the stored one's frame and these steps
	steps  []record.Step
	names  int
}

func (m *stepModel) check() {
	if stored := m.stored(); !bytes.Equal(stored, m.encode(stored, m.steps)) {
		m.t.Fatalf("after %d steps the store has %q", m.names, stored)
	}
}

// run makes some steps. Others begin and end while each runs, so they finish in any order.
func (m *stepModel) run(ctx context.Context) {
	for m.names < 12 && rapid.IntRange(0, 2).Draw(m.t, "more") > 0 {
		m.names++
		name := fmt.Sprint("step ", m.names)
		result := bytes.Repeat([]byte{byte(m.names)}, rapid.SampledFrom([]int{1, 300, 2000}).Draw(m.t, "size"))
		failure := rapid.SampledFrom([]error{nil, nil, errWork, dedup.NoEffect(errWork)}).Draw(m.t, "failure")
		_, err := dedup.Step(ctx, name, func(context.Context, dedup.StepInfo) ([]byte, error) {
			m.steps = append(m.steps, record.Step{Tag: record.Begun, Name: name})
			m.check()
			m.run(ctx)
			return result, failure
		})
		i := slices.IndexFunc(m.steps, func(s record.Step) bool { return s.Name == name })
		switch {
		case err == nil:
			m.steps[i] = record.Step{Tag: record.Result, Name: name, Result: slices.Clone(result)}
			clear(result) // The result is the caller's to change.
		case !errors.Is(err, errWork):
			m.t.Fatal(err)
		case failure != errWork: //nolint:errorlint // NoEffect wraps it
			m.steps = slices.Delete(m.steps, i, i+1)
		}
		m.check()
	}
}

// patchedGuard returns a Guard on a store that takes patches, and a function that reads that store.
func patchedGuard(t *rapid.T) (g *dedup.Guard, store *memory.Store, read func(key string) []byte) {
	store = memory.New(memory.Options{})
	g, err := dedup.New(store)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = errors.Join(g.Close(), store.Close()) })
	return g, store, func(key string) []byte {
		value, _ := store.Get(t.Context(), key)
		return value
	}
}

func TestAPatchedJournalEqualsItsWholeEncoding(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g, _, read := patchedGuard(t)
		key := record.PrefixOf("dedup").CallKeys("k").Journal
		m := &stepModel{t: t, stored: func() []byte { return read(key) }}
		m.encode = func(stored []byte, steps []record.Step) []byte {
			journal, _ := record.DecodeJournal(stored)
			journal.Steps = steps
			return journal.Encode()
		}
		for _, end := range []error{errWork, nil} {
			_, err := g.Once(t.Context(), "k", func(ctx context.Context) error {
				m.run(ctx)
				return end
			}, dedup.Resumable())
			if !errors.Is(err, end) {
				t.Fatal(err)
			}
		}
		if left := read(key); left != nil {
			t.Fatalf("the finished call has left %q", left)
		}
	})
}

func TestAPatchedTaskEqualsItsWholeEncoding(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g, store, read := patchedGuard(t)
		var key string
		m := &stepModel{t: t, stored: func() []byte { return read(key) }}
		m.encode = func(stored []byte, steps []record.Step) []byte {
			task, _ := record.DecodeTask(stored)
			task.Steps = steps
			return task.Encode()
		}
		end := errWork
		task, _ := dedup.NewTask(g, "pay", func(ctx context.Context, _ []byte) (string, error) {
			keys, _, _ := store.List(ctx, record.PrefixOf("dedup").TaskList(), "")
			key = keys[0]
			m.run(ctx)
			return "paid", end
		})
		input := make([]byte, rapid.SampledFrom([]int{1, 2000}).Draw(t, "input"))
		if _, err := task.Do(t.Context(), "k", input); !errors.Is(err, errWork) {
			t.Fatal(err)
		}
		m.check()
		end = nil
		for range 2 {
			if result, err := task.Do(t.Context(), "k", input); err != nil || result.Value != "paid" {
				t.Fatal(result, err)
			}
		}
		m.steps = nil
		m.check()
	})
}

func TestAStepDoesNotCopyTheResultsBeforeIt(t *testing.T) {
	const steps, size = 100, 4000
	g, result := storetest.Open(t, "memory://"), make([]byte, size)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := g.Once(t.Context(), "k", func(ctx context.Context) (err error) {
		for i := 0; i < steps && err == nil; i++ {
			_, err = dedup.Step(ctx, fmt.Sprint(i), gives(result, nil))
		}
		return err
	}, dedup.Resumable())
	runtime.ReadMemStats(&after)
	must(t, err)
	// A copy for each write would make that a hundred times.
	if times := (after.TotalAlloc - before.TotalAlloc) / (steps * size); times > 15 {
		t.Errorf("the call has allocated %d times the size of its results", times)
	}
}
