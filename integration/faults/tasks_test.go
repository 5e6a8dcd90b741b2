package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

const (
	// taskLease is short, unlike the other leases, since a claim that a fault has left behind must not hold up its task.
	taskLease = 2 * time.Second
	taskPace  = 2 * pace
	// maxPlannedFailures keeps the pauses between a task's attempts to seconds.
	maxPlannedFailures = 2
)

// A taskLoad has each client call and resume tasks, and keeps their histories. task_checks_test.go judges those.
type taskLoad struct {
	t     *testing.T
	now   func() int64
	tasks []*dedup.Task[taskPlan, string] // one for each client

	calls, ids                                   atomic.Int64
	answered, endedByResume, cancelledAfterSteps atomic.Int64

	mu        sync.Mutex
	histories map[int64]*taskHistory // by the task's number
	failures  map[int64]int          // planned ones so far

	stillListed []string // at the end of the run
}

// A taskPlan is a task's input. It is the same in each call of a key.
type taskPlan struct {
	Number     int64
	Failures   int
	IsDeclined bool
}

func planOf(number int64) taskPlan {
	return taskPlan{Number: number, Failures: int(number % (maxPlannedFailures + 1)), IsDeclined: number%7 == 0}
}

// resumeMark is a key in the context of each attempt that Resume makes.
type resumeMark struct{}

func newTaskLoad(t *testing.T, guards []*dedup.Guard, now func() int64) *taskLoad {
	l := &taskLoad{t: t, now: now, histories: map[int64]*taskHistory{}, failures: map[int64]int{}}
	for _, g := range guards {
		task, err := dedup.NewTask(g, "under faults", l.work, dedup.Lease(taskLease))
		storetest.Must(t, err)
		l.tasks = append(l.tasks, task)
	}
	return l
}

// resume runs Resume on each client until stop is called.
func (l *taskLoad) resume() (stop func()) {
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), resumeMark{}, true))
	var wg sync.WaitGroup
	for _, task := range l.tasks {
		wg.Go(func() {
			err := task.Resume(ctx, dedup.ResumeConfig{Every: 500 * time.Millisecond})
			if err != nil || ctx.Err() == nil {
				l.t.Errorf("Resume has returned %v", err)
			}
		})
	}
	return func() {
		cancel()
		wg.Wait()
	}
}

func (l *taskLoad) showsEnough() bool {
	return l.endedByResume.Load() > 0 && l.cancelledAfterSteps.Load() > 0
}

func (l *taskLoad) note(number int64, add func(*taskHistory)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.histories[number] == nil {
		l.histories[number] = &taskHistory{}
	}
	add(l.histories[number])
}

// work gives each attempt an outcome of its own, so that a task which is closed twice shows two.
func (l *taskLoad) work(ctx context.Context, p taskPlan) (string, error) {
	for _, name := range []string{"first", "second", "third"} {
		if err := l.step(ctx, p, name); err != nil {
			return "", err
		}
	}
	if ctx.Value(resumeMark{}) != nil {
		l.endedByResume.Add(1)
	}
	if p.IsDeclined {
		return "", dedup.Final(fmt.Sprint("declined ", l.ids.Add(1)), errPlanned)
	}
	return fmt.Sprint("paid ", l.ids.Add(1)), nil
}

func (l *taskLoad) step(ctx context.Context, p taskPlan, name string) error {
	call := l.now()
	result, err := dedup.Step(ctx, name, func(_ context.Context, info dedup.StepInfo) (stepValue, error) {
		run := stepRun{step: name, key: info.Key, id: l.ids.Add(1), call: call, isInterrupted: info.Interrupted}
		fails := l.takeFailure(p)
		run.hasEffect = !fails || run.id%2 == 0
		l.note(p.Number, func(h *taskHistory) { h.runs = append(h.runs, run) })
		time.Sleep(rand.N(5 * time.Millisecond))
		switch {
		case !run.hasEffect:
			return stepValue{}, dedup.NoEffect(errPlanned)
		case fails:
			return stepValue{}, errPlanned
		default:
			return stepValueOf(run.id), nil
		}
	})
	if err == nil {
		l.note(p.Number, func(h *taskHistory) { h.results = append(h.results, stepResult{name, result.checkedID(l.t), l.now()}) })
	}
	return err
}

func (l *taskLoad) takeFailure(p taskPlan) (fails bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	fails = l.failures[p.Number] < p.Failures && rand.N(2) == 0
	if fails {
		l.failures[p.Number]++
	}
	return fails
}

// callOnce now and then goes back to an old task, which must still be remembered.
func (l *taskLoad) callOnce(client int, random *rand.Rand) {
	number := l.calls.Add(1) / callsPerKey
	if random.IntN(10) == 0 {
		number = random.Int64N(number + 1)
	}
	switch dice := random.IntN(10); {
	case dice < 5:
		answer, _ := l.ask(client, number, doTask)
		// Few of the other cancellations find a task that has begun a step and is not running.
		if answer.stage == accepted && dice < 2 {
			l.ask(client, number, l.cancelTask)
		}
	case dice < 9:
		l.ask(client, number, peekTask)
	default:
		l.ask(client, number, l.cancelTask)
	}
}

// A taskCall returns an error only if it has learnt nothing of the task.
type taskCall func(task *dedup.Task[taskPlan, string], number int64) (taskAnswer, error)

// ask notes a call's answer, and reports whether it had one.
func (l *taskLoad) ask(client int, number int64, call taskCall) (taskAnswer, bool) {
	began := l.now()
	answer, err := call(l.tasks[client], number)
	if err != nil {
		if !errors.Is(err, dedup.ErrUnavailable) {
			l.t.Errorf("task %d: %v", number, err)
		}
		return answer, false
	}
	answer.call = began
	answer.end = l.now()
	l.answered.Add(1)
	l.note(number, func(h *taskHistory) { h.answers = append(h.answers, answer) })
	return answer, true
}

func doTask(task *dedup.Task[taskPlan, string], number int64) (taskAnswer, error) {
	result, err := task.Do(context.Background(), keyName("task", number), planOf(number))
	final, isFinal := dedup.AsFinal(err)
	switch {
	case err == nil:
		return taskAnswer{stage: ended, outcome: result.Value}, nil
	case isFinal:
		return taskAnswer{stage: ended, outcome: final.Code}, nil
	case result.Accepted:
		return taskAnswer{stage: accepted}, nil
	default:
		return taskAnswer{}, err
	}
}

func peekTask(task *dedup.Task[taskPlan, string], number int64) (taskAnswer, error) {
	progress, err := task.Peek(context.Background(), keyName("task", number))
	final, isFinal := dedup.AsFinal(err)
	switch {
	case isFinal:
		return taskAnswer{stage: ended, outcome: final.Code, hasSteps: final.Code == cancelled, steps: progress.Steps}, nil
	case err != nil:
		return taskAnswer{}, err
	case progress.Status == dedup.StatusDone:
		return taskAnswer{stage: ended, outcome: progress.Value}, nil
	case progress.Status == dedup.StatusAbsent:
		return taskAnswer{stage: absent}, nil
	default:
		return taskAnswer{stage: accepted}, nil
	}
}

func (l *taskLoad) cancelTask(task *dedup.Task[taskPlan, string], number int64) (taskAnswer, error) {
	steps, err := task.Cancel(context.Background(), keyName("task", number))
	if len(steps) > 0 {
		l.cancelledAfterSteps.Add(1)
	}
	switch {
	case err == nil:
		return taskAnswer{stage: ended, outcome: cancelled, hasSteps: true, steps: steps}, nil
	case errors.Is(err, dedup.ErrFinished):
		return taskAnswer{stage: ended, outcome: tooLate}, nil
	case errors.Is(err, dedup.ErrInFlight):
		return taskAnswer{stage: accepted}, nil
	default:
		return taskAnswer{}, err
	}
}

// awaitEnds peeks at one client's share of all tasks until none is open. It runs nothing, so only Resume can end them.
func (l *taskLoad) awaitEnds(client int) {
	var waiting []int64
	for number := int64(client); number <= l.calls.Load()/callsPerKey; number += clients {
		waiting = append(waiting, number)
	}
	hasSettled := func(number int64) bool {
		answer, isAnswered := l.ask(client, number, peekTask)
		return isAnswered && answer.stage != accepted
	}
	// The time starts after the first pass, which is long in a long run.
	waiting = slices.DeleteFunc(waiting, hasSettled)
	for deadline := time.Now().Add(5 * time.Minute); len(waiting) > 0 && time.Now().Before(deadline); {
		time.Sleep(10 * pace)
		waiting = slices.DeleteFunc(waiting, hasSettled)
	}
}

// awaitEmptyList gives Resume time for a task that no client has seen, since its creation came late.
func (l *taskLoad) awaitEmptyList() {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * pace) {
		l.stillListed = nil
		for pending, err := range l.tasks[0].Unfinished(context.Background()) {
			l.stillListed = append(l.stillListed, fmt.Sprintf("still listed: %+v, with the error %v", pending, err))
		}
		if len(l.stillListed) == 0 {
			return
		}
	}
}

// violations describes each task that has broken a promise, or is still listed.
func (l *taskLoad) violations() (bad []string) {
	for number, h := range l.histories {
		if broken := h.brokenPromises(); len(broken) > 0 {
			bad = append(bad, fmt.Sprintf("task %d: %q in %+v", number, broken, *h))
		}
	}
	return append(bad, l.stillListed...)
}
