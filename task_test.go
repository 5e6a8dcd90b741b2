package dedup_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/storetest"
)

var five = order{Cents: 5}

func TestATaskRunsOnceAndIsReplayedWithoutAClaim(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		w.wantPeek(ours, "k", "absent []")
		w.wantDo(rivals, "k", five, "paid 5, ran, accepted", nil)
		before := len(w.net.sent(""))
		w.wantDo(ours, "k", five, "paid 5, replayed, accepted", nil)
		w.wantDo(ours, "k", order{Cents: 6}, "", dedup.ErrMismatch)
		if calls := len(w.net.sent("")) - before; calls != 2 {
			w.Errorf("a replay and a mismatch took %d calls", calls)
		}
		w.wantPeek(ours, "k", "done [] paid 5")
		w.wantRuns(till, "charge 5", "mail 5")
		w.wantOutcomes(dedup.OpTask, dedup.OutcomeReplayed, dedup.OutcomeMismatch)
		if left := unfinished(w, ours); len(left) > 0 {
			w.Errorf("still listed: %+v", left)
		}
	})
}

func TestAFailedTaskIsAcceptedAndItsRetryGoesOn(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		till.failAt("mail", errWork)
		began := time.Now()
		w.wantDo(ours, "k", five, ", ran, accepted", errWork)
		w.wantDo(ours, "k", order{Cents: 6}, "", dedup.ErrMismatch)
		w.wantPeek(rivals, "k", "unfinished [{charge true} {mail false}]")

		pass(1000 * 24 * time.Hour) // An open task does not expire.
		got := unfinished(w, rivals)
		steps := []dedup.StepProgress{{Name: "charge", Done: true, Key: till.keys[0]}, {Name: "mail", Key: till.keys[1]}}
		want := dedup.Pending[order]{Key: "k", Input: five, Began: began.Local(), Attempts: 1, LastError: errWork.Error(), Steps: steps}
		if fmt.Sprint(got) != fmt.Sprint([]dedup.Pending[order]{want}) {
			w.Errorf("Unfinished gives %+v, want %+v", got, want)
		}

		till.set(nil)
		w.wantDo(rivals, "k", five, "paid 5, ran, accepted", nil)
		w.wantRuns(till, "charge 5", "mail 5", "mail 5 again")
	})
}

func TestAFinalErrorEndsATask(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		till.failAt("charge", dedup.Final("declined", errWork))
		r, err := ours.Do(w.ctx, "k", five)
		w.want(err, errWork)
		w.wantAnswer(r, err, "final declined, ran, accepted", nil)
		w.wantDo(rivals, "k", five, "final declined, replayed, accepted", nil)
		w.want(errOf(rivals.Cancel(w.ctx, "k")), dedup.ErrFinished)
	})
}

func TestAnOutcomeIsGivenOnlyOnceItIsStored(t *testing.T) {
	for name, outcome := range map[string]error{"a result": nil, "a final error": dedup.Final("declined", errWork)} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				till, ours, rivals := w.payTasks()
				till.failAt("mail", outcome)
				w.net.when(closesTask, fate{refused: true})
				r, err := ours.Do(w.ctx, "k", five)
				w.wantAnswer(r, err, ", ran, accepted", dedup.ErrUnknownOutcome)
				w.want(r.RecordErr, dedup.ErrUnavailable)
				pass(time.Second)
				// That is why: the task can still end in another way.
				must(w, errOf(rivals.Cancel(w.ctx, "k")))
			})
		})
	}
}

func TestEachWriteOfATaskSurvivesALostReply(t *testing.T) {
	const writes = 9 // the record, the claim, the takeover, two for each step, the outcome and the release
	for lost := 1; lost <= writes; lost++ {
		inWorld(t, func(w *world) {
			till, ours, rivals := w.payTasks()
			w.net.when(func(storeCall) bool { return len(w.net.sent("")) == lost }, fate{cut: true})
			w.wantDo(ours, "k", five, "paid 5, ran, accepted", nil)
			w.wantRuns(till, "charge 5", "mail 5")
			w.wantPeek(rivals, "k", "done [] paid 5")
			pass(time.Second) // for the release
			if sent := len(w.net.sent("")); sent != writes+1 {
				w.Errorf("with reply %d lost, there were %d calls", lost, sent)
			}
		})
	}
}

func TestNothingRunsWhileTheStoreIsDown(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		w.net.always(fate{cut: true})
		w.wantDo(ours, "k", five, "", dedup.ErrUnavailable)
		w.wantRuns(till)
		// The write has arrived all the same.
		resume(w, rivals, dedup.ResumeConfig{})
		pass(every)
		w.wantPeek(rivals, "k", "done [] paid 5")
	})
}

func TestATaskThatTheStoreHasLostIsNotAccepted(t *testing.T) {
	for _, test := range []struct {
		workErr    error
		isReadable bool
	}{{nil, true}, {errWork, true}, {errWork, false}} {
		inWorld(t, func(w *world) {
			till, ours, _ := w.payTasks()
			till.at("mail", func(context.Context) error {
				key := w.listStored(w.rival)[0].StoredKey
				value, _ := w.store.Get(w.ctx, key)
				must(w, errOf(w.store.Delete(w.ctx, key, value)))
				w.net.when(func(c storeCall) bool { return !test.isReadable && c.method == "Get" && c.key == key }, fate{refused: true})
				return test.workErr
			})
			w.wantDo(ours, "k", five, ", ran", dedup.ErrUnavailable)
		})
	}
}

func TestATaskOutlivesItsClientButNotItsDeadline(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, _ := w.payTasks()
		ctx, hangUp := context.WithTimeout(w.ctx, time.Minute)
		defer hangUp()
		till.at("charge", func(ctx context.Context) error {
			hangUp()
			<-ctx.Done()
			return ctx.Err()
		})
		began := time.Now()
		r, err := ours.Do(ctx, "k", five)
		w.wantAnswer(r, err, ", ran, accepted", context.DeadlineExceeded)
		if took := time.Since(began); took != time.Minute {
			w.Errorf("the work ended after %v", took)
		}
		w.wantPeek(ours, "k", "unfinished [{charge false}]")
	})
}

func TestADuplicateOfARunningTask(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		till.at("charge", takes(2*lease, nil))
		first := start(func() error { return errOf(rivals.Do(w.ctx, "k", five)) })
		w.wantDo(ours, "k", five, ", accepted", dedup.ErrInFlight)
		w.wantDo(ours, "k", order{Cents: 6}, "", dedup.ErrMismatch)
		w.want(errOf(ours.Cancel(w.ctx, "k")), dedup.ErrInFlight)
		w.wantPeek(ours, "k", "running [{charge false}]")
		w.wantDo(newTask(w, w.g, till.run, dedup.Wait(time.Second)), "k", five, ", accepted", dedup.ErrInFlight)

		patient := newTask(w, w.g, till.run, dedup.Wait(time.Hour))
		var waiters []func() dedup.Result[string]
		for range 20 {
			waiters = append(waiters, start(func() dedup.Result[string] {
				r, _ := patient.Do(w.ctx, "k", five)
				return r
			}))
		}
		creates := len(w.net.sent("Create"))
		must(w, first())
		for _, await := range waiters {
			w.wantAnswer(await(), nil, "paid 5, replayed, accepted", nil)
		}
		if claims := len(w.net.sent("Create")) - creates; claims > 0 {
			w.Errorf("the waiters have claimed a closed task %d times", claims)
		}
	})
}

func TestAWaiterTakesOverAFailedTask(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks(dedup.Wait(time.Minute))
		till.at("mail", takes(time.Second, errWork))
		first := start(func() error { return errOf(rivals.Do(w.ctx, "k", five)) })
		till.set(nil)
		w.wantDo(ours, "k", five, "paid 5, ran, accepted", nil)
		w.want(first(), errWork)
		w.wantRuns(till, "charge 5", "mail 5", "mail 5 again")
	})
}

func TestAWaiterGetsAnOutcomeWhoseClaimStays(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks(dedup.Wait(3 * time.Second))
		till.at("mail", takes(time.Second, nil))
		w.net.when(func(c storeCall) bool { return c.method == "Delete" }, fate{refused: true})
		first := start(func() error { return errOf(ours.Do(w.ctx, "k", five)) })
		w.wantDo(rivals, "k", five, "paid 5, replayed, accepted", nil)
		must(w, first())
	})
}

func TestAPanicOfATaskReachesItsCallerAndLeavesItUnfinished(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, _ := w.payTasks()
		till.at("mail", func(context.Context) error { panic("boom") })
		func() {
			defer func() {
				if p := recover(); p != "boom" {
					w.Errorf("recovered %v", p)
				}
			}()
			_, _ = ours.Do(w.ctx, "k", five)
		}()
		w.wantPeek(ours, "k", "unfinished [{charge true} {mail false}]")
		if got := unfinished(w, ours)[0].LastError; !strings.Contains(got, "panicked") {
			w.Errorf("the last error is %q", got)
		}
	})
}

func TestAStepThatWasLeftBehindCannotReopenATask(t *testing.T) {
	inWorld(t, func(w *world) {
		var straggler func() error
		task := newTask(w, w.g, func(ctx context.Context, _ order) (string, error) {
			straggler = start(func() error {
				return errOf(dedup.Step(ctx, "late", func(context.Context, dedup.StepInfo) (int, error) {
					time.Sleep(time.Second)
					return 1, nil
				}))
			})
			return "paid", nil
		})
		w.wantDo(task, "k", five, "paid, ran, accepted", nil)
		w.want(straggler(), dedup.ErrLeaseLost)
		w.wantPeek(task, "k", "done [] paid")
	})
}

func TestStepKeysOfTasks(t *testing.T) {
	inWorld(t, func(w *world) {
		stepKey := func(ctx context.Context, _ order) (string, error) { return dedup.StepKey(ctx, "charge") }
		keyOf := func(g *dedup.Guard, name, key string, in order) string {
			task, err := dedup.NewTask(g, name, stepKey, dedup.Retention(time.Minute))
			must(w, err)
			r, err := task.Do(w.ctx, key, in)
			must(w, err)
			pass(time.Minute)
			return r.Value
		}
		first := keyOf(w.g, "pay", "k", five)
		// Providers and inboxes keep these keys, so this text must never change.
		if want := "DryAk4odnhbk1uKb0BEay50qeYkRO6AC"; first != want || keyOf(w.rival, "pay", "k", five) != want {
			w.Errorf("the key is %q, and must be %q also after the retention", first, want)
		}
		plain, err := dedup.Do(w.ctx, w.g, "k", func(ctx context.Context) (string, error) { return stepKey(ctx, five) })
		must(w, err)
		keys := []string{
			first, plain.Value, keyOf(w.g, "pay", "k", order{Cents: 6}), keyOf(w.g, "pay", "other", five), keyOf(w.g, "refund", "k", five),
			keyOf(storetest.New(w.T, w.store, dedup.WithNamespace("other")), "pay", "k", five),
		}
		slices.Sort(keys)
		if len(slices.Compact(slices.Clone(keys))) != len(keys) {
			w.Errorf("some keys are the same: %q", keys)
		}
	})
}

func TestATaskInsideACallLivesOnWithoutIt(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		till.failAt("mail", dedup.NoEffect(errWork))
		direct := newTask(w, w.g, func(context.Context, order) (string, error) { return "", dedup.NoEffect(errWork) })
		var key string
		_, err := w.g.Once(w.ctx, "outer", func(ctx context.Context) error {
			_, err := dedup.Step(ctx, "pay", func(ctx context.Context, step dedup.StepInfo) (string, error) {
				key = step.Key
				return "", errors.Join(errOf(ours.Do(ctx, key, five)), errOf(direct.Do(ctx, "direct", five)))
			})
			return err
		}, dedup.Resumable())
		w.want(err, errWork)
		w.wantProgress("outer", "unfinished [{pay false}]")
		till.set(nil)
		resume(w, rivals, dedup.ResumeConfig{})
		pass(every)
		w.wantPeek(ours, key, "done [] paid 5")
	})
}

func TestWhatNewTaskRefuses(t *testing.T) {
	inWorld(t, func(w *world) {
		run := new(till).run
		unlisted := storetest.New(w.T, struct{ backend.Store }{w.store})
		for want, err := range map[string]error{
			"Guard is nil":        errOf(dedup.NewTask(nil, "pay", run)),
			"has 0 bytes":         errOf(dedup.NewTask(w.g, "", run)),
			"has 129 bytes":       errOf(dedup.NewTask(w.g, strings.Repeat("n", 129), run)),
			"function is nil":     errOf(dedup.NewTask[order, string](w.g, "pay", nil)),
			"Fingerprint":         errOf(dedup.NewTask(w.g, "pay", run, dedup.Fingerprint([]byte("x")))),
			"backend.Lister":      errOf(dedup.NewTask(unlisted, "pay", run)),
			"keeps no field":      errOf(dedup.NewTask(w.g, "pay", func(context.Context, struct{ a int }) (int, error) { return 0, nil })),
			"may be negative":     newTask(w, w.g, run).Resume(w.ctx, dedup.ResumeConfig{Every: -1}),
			"the key is empty":    errOf(newTask(w, w.g, run).Do(w.ctx, "", five)),
			"limit is 65536":      errOf(newTask(w, w.g, run).Cancel(w.ctx, strings.Repeat("k", dedup.MaxKey+1))),
			"not the stored key":  errOf(w.g.CancelStored(w.ctx, "k")),
			"key is empty":        errOf(newTask(w, w.g, run).Peek(w.ctx, "")),
			"that is not the sto": errOf(w.g.CancelStored(w.ctx, "other:k/tAAAAAAAA.AAAAAAAAAAAAAAAAAAAAAA")),
		} {
			if !errors.Is(err, dedup.ErrInvalid) || !strings.Contains(err.Error(), want) {
				w.Errorf("error = %v, want an ErrInvalid with %q", err, want)
			}
		}
	})
}

func TestAnInputThatCannotBeStoredIsRefused(t *testing.T) {
	type input struct {
		Text   string
		Rate   float64
		Any    any
		Card   string `json:"-"`
		secret int
	}
	inWorld(t, func(w *world) {
		task := newTask(w, w.g, func(context.Context, input) (int, error) { return 0, errWork })
		for want, in := range map[string]input{
			"the limit is 65536":                {Text: strings.Repeat("x", 64<<10)},
			"input.Text is not valid UTF-8":     {Text: "\xff"},
			"input.Any[key] is in an interface": {Any: map[string]any{"cents": 4200}},
			"input.Card is tagged":              {Card: "4242"},
			"NaN":                               {Rate: math.NaN()},
			"input.Any":                         {Any: int64(1<<62 + 1)},
			"input.secret is not exported":      {secret: 1},
		} {
			r, err := task.Do(w.ctx, "k", in)
			if !errors.Is(err, dedup.ErrInvalid) || errors.Is(err, dedup.ErrNoResult) || !strings.Contains(err.Error(), want) || r.Accepted {
				w.Errorf("Do = %+v, %v; want an ErrInvalid with %q", r, err, want)
			}
		}
		if calls := w.net.sent(""); len(calls) > 0 {
			w.Errorf("the store got %d calls", len(calls))
		}
		w.want(errOf(task.Do(w.ctx, "k", input{Any: map[string]any{"cents": 4200.0, "tags": []any{"a", nil}}})), errWork)
	})
}

func TestTheLargestTaskFitsTheStore(t *testing.T) {
	key := strings.Repeat("k", dedup.MaxKey)
	inWorld(t, func(w *world) {
		size, hasFailed := dedup.MaxResult, false
		task, err := dedup.NewTask(w.g, strings.Repeat("n", 128), func(ctx context.Context, _ []byte) ([]byte, error) {
			// Results of falling sizes fill the room to its last byte.
			for i := 0; i < 250 && !hasFailed; i++ {
				_, err := dedup.Step(ctx, fmt.Sprintf("%0128d", i), func(context.Context, dedup.StepInfo) ([]byte, error) {
					return make([]byte, max(256<<10>>max(i-230, 0), 1)), nil
				})
				must(w, err)
			}
			if !hasFailed {
				hasFailed = true
				return nil, errors.New(strings.Repeat("e", 10<<10))
			}
			return make([]byte, size), nil
		})
		must(w, err)
		in := make([]byte, 64<<10)
		_, _ = task.Do(w.ctx, key, in)
		if pending := unfinished(w, task)[0]; len(pending.LastError) != 1<<10 || len(pending.Steps) != 250 {
			w.Errorf("stored %d steps, and an error of %d bytes", len(pending.Steps), len(pending.LastError))
		}

		r, err := task.Do(w.ctx, key, in)
		must(w, err)
		w.want(r.RecordErr, dedup.ErrNoResult)
		if len(r.Value) != size {
			w.Errorf("the first caller got %d bytes", len(r.Value))
		}
		w.want(errOf(task.Do(w.ctx, key, in)), dedup.ErrNoResult)

		size = dedup.MaxResult - len(key) - len(in)
		r, err = task.Do(w.ctx, key[1:]+"2", in)
		must(w, errors.Join(err, r.RecordErr))
		for _, c := range w.net.sent("") {
			if len(c.value) > backend.MaxValue {
				w.Fatalf("a value has %d bytes", len(c.value))
			}
		}
	}, dedup.WithEncryption(make([]byte, 32)))
}

func TestAWorkThatChangesItsInputChangesNoRecord(t *testing.T) {
	inWorld(t, func(w *world) {
		task := newTask(w, w.g, func(_ context.Context, in []byte) (string, error) {
			clear(in)
			return "", errWork
		})
		mine := []byte("five")
		for range 2 {
			w.want(errOf(task.Do(w.ctx, "k", mine)), errWork)
		}
		if stored := unfinished(w, task)[0].Input; string(stored) != "five" || string(mine) != "five" {
			w.Errorf("the store has %q, and the caller %q", stored, mine)
		}
	})
}

func TestADeployThatAddsAFieldToTheInput(t *testing.T) {
	type newOrder struct {
		Discount int
		Tags     []string
		Cents    int
	}
	inWorld(t, func(w *world) {
		till, old, _ := w.payTasks()
		var keys []string
		failure := errWork
		current := newTask(w, w.rival, func(ctx context.Context, _ newOrder) (string, error) {
			key, _ := dedup.StepKey(ctx, "charge")
			keys = append(keys, key)
			return "paid", failure
		})

		till.failAt("charge", errWork)
		w.wantDo(old, "accepted by old", five, ", ran, accepted", errWork)
		w.want(errOf(current.Do(w.ctx, "accepted by old", newOrder{Cents: 5, Discount: 1})), dedup.ErrMismatch)
		w.want(errOf(current.Do(w.ctx, "accepted by old", newOrder{Cents: 5, Tags: []string{}})), errWork)
		if keys[0] != till.keys[0] {
			w.Error("the step has another key after the deploy")
		}
		till.set(nil)
		w.want(errOf(current.Do(w.ctx, "no discount", newOrder{Cents: 6})), errWork)
		w.want(errOf(current.Do(w.ctx, "discount", newOrder{Cents: 7, Discount: 1})), errWork)

		r, err := old.Do(w.ctx, "discount", order{Cents: 7})
		if r.Accepted || r.Ran || errors.Is(err, dedup.ErrMismatch) || errors.Is(err, dedup.ErrInvalid) || !strings.Contains(fmt.Sprint(err), "input.Discount") {
			w.Errorf("the old process says %+v, %v", r, err)
		}
		resume(w, old, dedup.ResumeConfig{})
		pass(time.Hour)
		if ran := till.ran(); len(ran) != 5 || slices.Contains(ran, "charge 7") {
			w.Errorf("the old process has run %q", ran)
		}
		w.wantLog("Resume leaves an unfinished task")
		var listed []string
		for pending, err := range old.Unfinished(w.ctx) {
			listed = append(listed, fmt.Sprint(pending.Key, " ", pending.Attempts, " ", err != nil))
		}
		if !slices.Equal(listed, []string{"discount 1 true"}) {
			w.Errorf("Unfinished gives %q", listed)
		}

		failure = nil
		resume(w, current, dedup.ResumeConfig{})
		pass(every)
		w.wantPeek(old, "discount", "done [] paid")
	})
}

func TestAnEncryptedTask(t *testing.T) {
	oldKey, newKey := bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)
	inWorld(t, func(w *world) {
		till, ours, _ := w.payTasks()
		taskWith := func(opts ...dedup.Option) *payTask { return newTask(w, storetest.New(w.T, w.store, opts...), till.run) }
		in := order{Cents: 5, Note: "secret note"}
		till.failAt("mail", errors.New("secret error"))
		_, _ = ours.Do(w.ctx, "secret key", in)
		_, _ = ours.Do(w.ctx, "secret key 2", in)
		must(w, errOf(newTask(w, w.g, func(context.Context, order) (string, error) { return "secret result", nil }).Do(w.ctx, "done", in)))
		for _, c := range w.net.sent("") {
			if bytes.Contains(c.value, []byte("secret")) {
				w.Fatalf("the store got %q", c.value)
			}
		}

		keyless := taskWith()
		w.wantDo(keyless, "secret key", in, "", dedup.ErrEncrypted)
		if got := w.listStored(storetest.New(w.T, w.store))[0]; got.LastError != "(encrypted)" || got.Name != "pay" {
			w.Errorf("without the key, the list has %+v", got)
		}
		steps, err := keyless.Cancel(w.ctx, "secret key 2")
		if err != nil || steps[0].Key != till.keys[2] {
			w.Errorf("without the key, Cancel = %+v, %v", steps, err)
		}

		// One attempt with both keys lets the old one go.
		_, _ = taskWith(dedup.WithEncryption(newKey, oldKey)).Do(w.ctx, "secret key", in)
		till.set(nil)
		rotated := taskWith(dedup.WithEncryption(newKey))
		if got := unfinished(w, rotated)[0]; got.Input != in || got.LastError != "secret error" {
			w.Errorf("after the rotation, Unfinished gives %+v", got)
		}
		w.wantDo(rotated, "secret key", in, "paid 5, ran, accepted", nil)
	}, dedup.WithEncryption(oldKey))
}

func TestAnOldProcessLeavesAnInputWhoseNewFieldPointsToZero(t *testing.T) {
	type newOrder struct {
		Cents   int
		Capture *bool
	}
	inWorld(t, func(w *world) {
		till, old, _ := w.payTasks()
		current := newTask(w, w.rival, func(context.Context, newOrder) (string, error) { return "", errWork })
		w.want(errOf(current.Do(w.ctx, "unset", newOrder{Cents: 5})), errWork)
		w.want(errOf(current.Do(w.ctx, "set", newOrder{Cents: 6, Capture: new(false)})), errWork)
		resume(w, old, dedup.ResumeConfig{})
		pass(every)
		w.wantRuns(till, "charge 5", "mail 5")
		w.wantLog("input.Capture is set")
	})
}

func TestARetryRunsWithTheStoredInput(t *testing.T) {
	inWorld(t, func(w *world) {
		const first = `{"a":1,"b":2}`
		task := newTask(w, w.g, func(_ context.Context, in json.RawMessage) (string, error) {
			if string(in) != first {
				w.Errorf("an attempt got %s", in)
			}
			return "", errWork
		})
		for _, in := range []string{first, `{"b":2,"a":1}`} {
			w.want(errOf(task.Do(w.ctx, "k", json.RawMessage(in))), errWork)
		}
	})
}

func TestATaskThatIsLostBeforeItsClaimIsNotAccepted(t *testing.T) {
	for _, isReplaced := range []bool{false, true} {
		inWorld(t, func(w *world) {
			till, ours, rivals := w.payTasks()
			till.failAt("charge", errWork)
			w.net.next("Create", fate{back: time.Second})
			var result dedup.Result[string]
			slow := start(func() (err error) {
				result, err = ours.Do(w.ctx, "k", five)
				return err
			})
			key := w.listStored(w.rival)[0].StoredKey
			value, _ := w.store.Get(w.ctx, key)
			must(w, errOf(w.store.Delete(w.ctx, key, value)))
			if isReplaced {
				w.wantDo(rivals, "k", order{Cents: 6}, ", ran, accepted", errWork)
			}
			err := slow()
			w.wantAnswer(result, err, "", dedup.ErrUnavailable)
		})
	}
}

func TestATaskIsKeptForTheLongerOfTwoDeploysRetentions(t *testing.T) {
	for want, end := range map[string]func(*world, *payTask) error{
		"done [] paid 5": func(w *world, task *payTask) error { return errOf(task.Do(w.ctx, "k", five)) },
		"done [{charge true} {mail false}] the task was cancelled": func(w *world, task *payTask) error { return errOf(task.Cancel(w.ctx, "k")) },
	} {
		inWorld(t, func(w *world) {
			w.leaveUnfinished("k")
			_, longer, _ := w.payTasks(dedup.Retention(48 * time.Hour))
			must(w, end(w, longer))
			pass(47 * time.Hour)
			w.wantPeek(longer, "k", want)
		})
	}
}

func TestATaskThatEndsWhileItIsReadDoesNotSeemUnfinished(t *testing.T) {
	for _, check := range []func(*world, *payTask){
		func(w *world, task *payTask) { w.wantPeek(task, "k", "done [] paid 5") },
		func(w *world, task *payTask) {
			if left := unfinished(w, task); len(left) > 0 {
				w.Errorf("Unfinished gives %+v", left)
			}
		},
	} {
		for _, isClaimReadLast := range []bool{false, true} {
			inWorld(t, func(w *world) {
				till, ours, rivals := w.payTasks()
				till.at("mail", takes(time.Second/2, nil))
				running := start(func() error { return errOf(rivals.Do(w.ctx, "k", five)) })
				storedKey := w.listStored(w.rival)[0].StoredKey
				isLate := func(c storeCall) bool { return c.method == "Get" && (c.key != storedKey) == isClaimReadLast }
				w.net.when(isLate, fate{there: time.Second})
				check(w, ours)
				must(w, running())
			})
		}
	}
}

func TestATaskThatIsReadBeforeItsFirstAttemptDoesNotSeemUnfinishedAfterIt(t *testing.T) {
	inWorld(t, func(w *world) {
		_, ours, _ := w.payTasks()
		w.net.next("Create", fate{back: time.Second / 2})
		running := start(func() error { return errOf(ours.Do(w.ctx, "k", five)) })
		storedKey := w.listStored(w.rival)[0].StoredKey
		w.net.when(func(c storeCall) bool { return c.method == "Get" && c.key != storedKey }, fate{there: time.Second})
		w.wantPeek(ours, "k", "done [] paid 5")
		must(w, running())
	})
}

func TestALookAtTasksTakesOneRoundTrip(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, rivals := w.payTasks()
		w.leaveUnfinished("failed", "also failed")
		w.wantDo(rivals, "done", five, "paid 5, ran, accepted", nil)
		till.at("mail", takes(time.Second, nil))
		running := start(func() error { return errOf(rivals.Do(w.ctx, "running", five)) })

		const roundTrip = 10 * time.Millisecond
		w.net.when(func(c storeCall) bool { return c.method == "Get" }, fate{back: roundTrip})
		began := time.Now()
		w.wantPeek(ours, "absent", "absent []")
		w.wantPeek(ours, "done", "done [] paid 5")
		w.wantPeek(ours, "failed", "unfinished [{charge true} {mail false}]")
		w.wantPeek(ours, "running", "running [{charge true} {mail false}]")
		listed := len(unfinished(w, ours))
		if took := time.Since(began); listed != 3 || took != 5*roundTrip {
			w.Errorf("four calls of Peek and a list of %d tasks took %v", listed, took)
		}
		must(w, running())
	})
}

func TestNobodyWaitsForTheClaimOfAClosedTaskButClose(t *testing.T) {
	for name, closeTask := range map[string]func(*world, *payTask){
		"Do": func(w *world, task *payTask) { w.wantDo(task, "k", five, "paid 5, ran, accepted", nil) },
		"Cancel": func(w *world, task *payTask) {
			w.leaveUnfinished("k")
			must(w, errOf(task.Cancel(w.ctx, "k")))
		},
	} {
		inWorld(t, func(w *world) {
			_, ours, rivals := w.payTasks()
			w.net.next("Delete", fate{there: time.Second})
			began := time.Now()
			closeTask(w, ours)
			pass(0)
			claimKey := w.net.sent("Delete")[0].key
			isClaimed := func() bool {
				claim, err := w.store.Get(w.ctx, claimKey)
				must(w, err)
				return claim != nil
			}

			retry, _ := rivals.Do(w.ctx, "k", five)
			progress, _ := rivals.Peek(w.ctx, "k")
			_, err := rivals.Cancel(w.ctx, "k")
			if !retry.Replayed || progress.Status != dedup.StatusDone || errors.Is(err, dedup.ErrInFlight) {
				w.Errorf("after %s, Do = %+v, Peek = %+v and Cancel = %v", name, retry, progress, err)
			}
			if took := time.Since(began); took > 0 || !isClaimed() {
				w.Errorf("%s has waited for the release: %v", name, took)
			}
			must(w, w.g.Close())
			if isClaimed() {
				w.Errorf("after %s, Close has left the claim", name)
			}
		})
	}
}

func TestAKeyThatReturnsAfterAShortRetentionMeetsNoOldClaim(t *testing.T) {
	for _, closeTask := range []func(*world, *payTask){
		func(w *world, task *payTask) { w.wantDo(task, "k", five, "paid 5, ran, accepted", nil) },
		func(w *world, task *payTask) { must(w, errOf(task.Cancel(w.ctx, "k"))) },
	} {
		inWorld(t, func(w *world) {
			const retention = 100 * time.Millisecond
			till, ours, rivals := w.payTasks(dedup.Retention(retention))
			till.failAt("mail", errWork)
			w.wantDo(rivals, "k", five, ", ran, accepted", errWork)
			till.set(nil)
			w.net.next("Delete", fate{there: time.Second})
			closeTask(w, ours)
			pass(2 * retention)
			w.wantDo(ours, "k", five, "paid 5, ran, accepted", nil)
		})
	}
}

func TestTheRetryOfAFailedTaskNeverMeetsItsOwnClaim(t *testing.T) {
	inWorld(t, func(w *world) {
		till, ours, _ := w.payTasks()
		w.net.next("Delete", fate{there: time.Second})
		till.failAt("mail", errWork)
		w.wantDo(ours, "k", five, ", ran, accepted", errWork)
		till.set(nil)
		w.wantDo(ours, "k", five, "paid 5, ran, accepted", nil)
	})
}

// The task is stored and will run again, so the step that began it has had an effect.
func TestNoEffectFromATaskDoesNotUndoTheStepAroundIt(t *testing.T) {
	inWorld(t, func(w *world) {
		inner := newTask(w, w.g, func(context.Context, order) (string, error) { return "", dedup.NoEffect(errWork) })
		_, err := w.g.Once(w.ctx, "outer", func(ctx context.Context) error {
			return errOf(dedup.Step(ctx, "pay", func(ctx context.Context, step dedup.StepInfo) (string, error) {
				return "", errOf(inner.Do(ctx, step.Key, five))
			}))
		}, dedup.Resumable())
		w.want(err, errWork)
		w.wantProgress("outer", "unfinished [{pay false}]")
	})
}
