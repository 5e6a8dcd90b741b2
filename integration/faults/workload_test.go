package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/dedup/dedup"
)

const (
	// callsPerKey is how many calls, from any workers, go to one key before the next is used.
	callsPerKey = 5
	briefTTL    = 2 * time.Second
	briefKeys   = 8
	maxWait     = 300 * time.Millisecond
)

var errPlanned = errors.New("planned failure")

// moves are the steps of a Transition's key. They form a cycle, in which a step that is
// sent again could be taken twice.
var moves = [][2]string{{"", "open"}, {"open", "shut"}, {"shut", "open"}}

// A plan says how a Do goes.
type plan struct{ fails, waits, fences, resumable bool }

// A workload makes calls, and keeps their history.
type workload struct {
	t     *testing.T
	began time.Time
	runs  atomic.Int64
	tasks *taskLoad // has its own callers, counts and histories

	locks, tokens, jobs, payments, steps atomic.Int64 // calls so far
	issued                               sync.Map     // key → token

	answered, failed atomic.Int64
	duringFaults     int64 // of those answered

	mu      sync.Mutex
	history []porcupine.Operation
}

// A worker is one caller on one of the Guards.
type worker struct {
	*workload
	id     int
	g      *dedup.Guard
	random *rand.Rand
}

func (w *workload) now() int64 { return int64(time.Since(w.began)) }

func (w worker) note(e event, call, end int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.history = append(w.history, porcupine.Operation{ClientId: w.id, Input: e, Call: call, Return: end})
}

// answer notes a call that has just returned with a known outcome.
func (w worker) answer(e event, call int64) bool {
	w.note(e, call, w.now())
	w.answered.Add(1)
	return true
}

// noAnswer notes a call that failed, and that may yet have the given effect.
func (w worker) noAnswer(e event, call int64, err error) bool {
	if !errors.Is(err, dedup.ErrUnavailable) {
		w.t.Errorf("%s: %v", e.key, err)
	}
	if e.what != "" {
		w.note(e, call, open)
	}
	w.failed.Add(1)
	return false
}

func keyName(kind string, number int64) string { return fmt.Sprint(kind, "-", number) }

// nextKey now and then goes back to an old key, which must still be remembered.
func (w worker) nextKey(kind string, calls *atomic.Int64) string {
	number := calls.Add(1) / callsPerKey
	if w.random.IntN(10) == 0 {
		number = w.random.Int64N(number + 1)
	}
	return keyName(kind, number)
}

func (w worker) callOnce() {
	switch dice := w.random.IntN(27); {
	case dice < 3:
		w.inspect(keyName("do", w.jobs.Load()/callsPerKey))
	case dice < 8:
		w.acquire(w.nextKey("lock", &w.locks))
	case dice < 13:
		w.consume(w.nextKey("token", &w.tokens))
	case dice < 19:
		w.do(w.nextKey("do", &w.jobs), plan{fails: w.random.IntN(5) == 0, waits: w.random.IntN(3) == 0, fences: w.random.IntN(2) == 0})
	case dice < 23:
		w.transition(w.nextKey("state", &w.steps), moves[w.random.IntN(len(moves))])
	case dice < 26:
		w.do(w.nextKey("payment", &w.payments), plan{fails: w.random.IntN(2) == 0, resumable: true})
	default:
		w.acquireBriefly(keyName("brief", w.random.Int64N(briefKeys)))
	}
}

// The calls report whether they got an answer.

func (w worker) acquire(key string) bool {
	call := w.now()
	switch _, err := w.g.Acquire(context.Background(), key); {
	case err == nil:
		return w.answer(event{key: key, what: won}, call)
	case errors.Is(err, dedup.ErrDuplicate):
		return w.answer(event{key: key, what: refused}, call)
	default:
		return w.noAnswer(event{key: key, what: mayWin}, call, err)
	}
}

// acquireBriefly notes only wins, since a lock may expire late.
func (w worker) acquireBriefly(key string) {
	call := w.now()
	switch _, err := w.g.Acquire(context.Background(), key, dedup.TTL(briefTTL)); {
	case err == nil:
		w.answer(event{key: key, what: wonBrief, wonBy: w.now(), heldUntil: call + int64(briefTTL)}, call)
	case !errors.Is(err, dedup.ErrDuplicate):
		w.noAnswer(event{key: key}, call, err)
	}
}

// keepAlive holds a brief lock for two of its TTLs, or until it is told that it is lost.
func (w worker) keepAlive(key string) {
	call := w.now()
	lock, err := w.g.Acquire(context.Background(), key, dedup.TTL(briefTTL))
	if err != nil {
		return
	}
	e := event{key: key, what: wonBrief, wonBy: w.now()}
	held, stop := lock.KeepAlive(context.Background())
	defer stop()
	e.fence, _ = dedup.Fence(held) // 0 after a failure
	for now := e.wonBy; held.Err() == nil && now < e.wonBy+int64(2*briefTTL); now = w.now() {
		e.heldUntil = now
		time.Sleep(pace)
	}
	w.note(e, call, e.wonBy)
	w.answered.Add(1)
}

func (w worker) consume(key string) bool {
	token, issued := w.issued.Load(key)
	if !issued {
		fresh, err := w.g.Issue(context.Background(), key)
		if err != nil {
			return w.noAnswer(event{key: key}, 0, err)
		}
		token, _ = w.issued.LoadOrStore(key, fresh)
	}
	call := w.now()
	switch err := w.g.Consume(context.Background(), key, token.(string)); {
	case err == nil:
		return w.answer(event{key: key, what: won}, call)
	case errors.Is(err, dedup.ErrDuplicate):
		return w.answer(event{key: key, what: refused}, call)
	case errors.Is(err, dedup.ErrInvalidToken):
		return w.answer(event{key: key, what: vanished}, call)
	default:
		return w.noAnswer(event{key: key, what: spent}, call, err)
	}
}

func (w worker) do(key string, p plan) bool {
	call, id := w.now(), w.runs.Add(1)
	var finished int64
	var opts []dedup.CallOption
	if p.waits {
		opts = append(opts, dedup.Wait(maxWait))
	}
	if p.resumable {
		opts = append(opts, dedup.Resumable())
	}
	result, err := dedup.Do(context.Background(), w.g, key, func(ctx context.Context) (int64, error) {
		w.answer(event{key: key, what: won, id: id}, call)
		if p.fences {
			w.fence(ctx, key, id)
		}
		stepFailed := p.resumable && (!w.step(ctx, key, "first", id, false) || !w.step(ctx, key, "second", id, p.fails && id%2 == 0))
		time.Sleep(time.Duration(w.random.IntN(5)) * time.Millisecond)
		if finished = w.now(); p.fails || stepFailed {
			return 0, errPlanned
		}
		return id, nil
	}, opts...)
	switch {
	case result.Ran && err != nil:
		w.note(event{key: key, what: released, id: id}, finished, open)
	case errors.Is(result.RecordErr, dedup.ErrLeaseLost):
		w.note(event{key: key, what: vanished, id: id}, finished, w.now()) // the lease outlasts the run
	case result.RecordErr != nil:
		w.note(event{key: key, what: recorded, id: id}, finished, open)
	case result.Ran:
		w.note(event{key: key, what: recorded, id: id}, finished, w.now())
	case result.Replayed:
		w.answer(event{key: key, what: replayed, id: result.Value}, call)
	case errors.Is(err, dedup.ErrInFlight):
		w.answer(event{key: key, what: inFlight}, call)
	default:
		return w.noAnswer(event{key: key, what: mayWin}, call, err)
	}
	return true
}

// step keeps a history for each step of a key, and reports whether this one has a result.
func (w worker) step(ctx context.Context, key, name string, id int64, fails bool) bool {
	call, e, ran := w.now(), event{key: key + "/" + name, id: id}, false
	result, err := dedup.Step(ctx, name, func(_ context.Context, info dedup.StepInfo) (stepValue, error) {
		if e.what = won; info.Interrupted {
			e.what = resumed
		}
		ran = w.answer(e, call)
		if call = w.now(); fails {
			return stepValue{}, errPlanned
		}
		return stepValueOf(id), nil
	})
	switch {
	case err == nil && ran:
		e.what = recorded
	case err == nil:
		e.what, e.id = replayed, result.checkedID(w.t)
	case errors.Is(err, errPlanned):
		return false
	case errors.Is(err, dedup.ErrLeaseLost):
		e.what = vanished // the lease outlasts the run
	case ran:
		e.what = mayEnd
		return w.noAnswer(e, call, err)
	default:
		return w.noAnswer(e, call, err)
	}
	return w.answer(e, call) && err == nil
}

func (w worker) fence(ctx context.Context, key string, id int64) {
	call := w.now()
	switch fence, err := dedup.Fence(ctx); {
	case err == nil:
		w.answer(event{key: key, what: fenced, id: id, fence: fence}, call)
	case errors.Is(err, dedup.ErrLeaseLost):
		w.answer(event{key: key, what: vanished, id: id}, call) // the lease outlasts the run
	default:
		w.noAnswer(event{key: key}, call, err)
	}
}

func (w worker) transition(key string, move [2]string) bool {
	call, e := w.now(), event{key: key, from: move[0], to: move[1]}
	err := w.g.Transition(context.Background(), key, e.from, e.to)
	wrongState, isWrongState := errors.AsType[*dedup.StateError](err)
	switch {
	case err == nil:
		e.what = stepped
	case isWrongState:
		e.what, e.to = seenIn, wrongState.Current
	case errors.Is(err, dedup.ErrDuplicate):
		e.what = seenIn
	case errors.Is(err, dedup.ErrUnknownOutcome):
		e.what = mayStep
		return w.noAnswer(e, call, err)
	default:
		return w.noAnswer(e, call, err) // which must have had no effect
	}
	return w.answer(e, call)
}

func (w worker) inspect(key string) {
	call := w.now()
	status, err := w.g.Inspect(context.Background(), key)
	if err != nil {
		w.noAnswer(event{key: key}, call, err)
		return
	}
	seen := map[dedup.Status]happening{dedup.StatusAbsent: seenFree, dedup.StatusRunning: inFlight, dedup.StatusDone: seenDone}
	w.answer(event{key: key, what: seen[status]}, call)
}

// revisit calls on this worker's share of all keys once more, until each has
// answered. A record that was lost unnoticed shows as a second win.
func (w worker) revisit(workers int) {
	deadline := time.Now().Add(5 * time.Minute)
	each := func(kind string, calls *atomic.Int64, call func(key string) bool) {
		for number := int64(w.id); number <= calls.Load()/callsPerKey; {
			if time.Now().After(deadline) {
				w.t.Errorf("worker %d did not recover", w.id)
				return
			}
			if call(keyName(kind, number)) {
				number += int64(workers)
			}
		}
	}
	each("lock", &w.locks, w.acquire)
	each("token", &w.tokens, w.consume)
	each("do", &w.jobs, func(key string) bool { return w.do(key, plan{}) })
	each("payment", &w.payments, func(key string) bool { return w.do(key, plan{resumable: true}) })
	each("state", &w.steps, func(key string) bool { return w.transition(key, moves[0]) })
}
