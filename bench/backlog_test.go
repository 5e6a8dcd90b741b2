package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

// This file times what is done with tasks that are stored. The hand-written way has a row for each task and for each step.
const taskTables = `
	CREATE TABLE tasks (key text COLLATE "C" PRIMARY KEY, input bytea, result bytea, state text, attempts int, locked_until timestamptz);
	CREATE INDEX ON tasks (locked_until) WHERE state = 'open';
	CREATE TABLE steps (task text COLLATE "C", name text, result bytea, PRIMARY KEY (task, name))`

const (
	stepsOfRow = `ARRAY (SELECT name FROM steps WHERE task = key)`
	resumers   = 8 // the default of ResumeConfig.Concurrency
)

var (
	storedPayment = payment{User: "ann", Cents: 4200, Note: "two books"}
	errOutage     = errors.New("the provider is down")
)

// A backlogField has tasks that have failed in their second step, or that are done, both in the store and in the peer's tables.
type backlogField struct {
	*postgresField
	task      *dedup.Task[payment, string]
	keys      []string
	isFailing atomic.Bool
}

func withTasks(b *testing.B, count int, areDone bool) *backlogField {
	f := &backlogField{postgresField: onPostgres(b, 0)}
	f.isFailing.Store(!areDone)
	var err error
	f.task, err = dedup.NewTask(f.guard, "pay", f.pay)
	must(b, err)
	for i := range count {
		f.keys = append(f.keys, fmt.Sprint("order-", i))
	}
	f.exec(taskTables)
	input, err := json.Marshal(storedPayment)
	must(b, err)
	storetest.InBulk(b, count, func(i int) error {
		r, _ := f.task.Do(b.Context(), f.keys[i], storedPayment) // Accepted says all that matters here.
		_, err := f.pool.Exec(b.Context(), `WITH step AS (INSERT INTO steps VALUES ($1, '0', $3))
			INSERT INTO tasks VALUES ($1, $2, CASE WHEN $4 THEN $3::bytea END, CASE WHEN $4 THEN 'done' ELSE 'open' END, 1, now())`,
			f.keys[i], input, []byte(strconv.Quote(receipt)), areDone)
		return expect(r.Accepted, err)
	})
	f.isFailing.Store(false)
	f.reset = nil
	return f
}

func (f *backlogField) pay(ctx context.Context, _ payment) (out string, err error) {
	for i := 0; i < taskSteps && err == nil; i++ {
		out, err = dedup.Step(ctx, strconv.Itoa(i), func(context.Context, dedup.StepInfo) (string, error) {
			if i > 0 && f.isFailing.Load() {
				return "", errOutage
			}
			return receipt, nil
		})
	}
	return out, err
}

func (f *backlogField) anyKey() string { return f.keys[rand.N(len(f.keys))] }

func BenchmarkPostgresTaskReplay(b *testing.B) {
	f := withTasks(b, 1000, true)
	f.mostCallers = 64
	f.add("INSERT, then SELECT", func(ctx context.Context, _ string) error {
		key := f.anyKey()
		input, err := json.Marshal(storedPayment)
		if err == nil {
			_, err = f.pool.Exec(ctx, `INSERT INTO tasks VALUES ($1, $2, NULL, 'open', 1, now()) ON CONFLICT DO NOTHING`, key, input)
		}
		var storedInput, result []byte
		if err == nil {
			err = f.pool.QueryRow(ctx, `SELECT input, result FROM tasks WHERE key = $1`, key).Scan(&storedInput, &result)
		}
		return expect(bytes.Equal(input, storedInput), errors.Join(err, json.Unmarshal(result, new(string))))
	})
	f.add("Task.Do", func(ctx context.Context, _ string) error {
		r, err := f.task.Do(ctx, f.anyKey(), storedPayment)
		return expect(r.Replayed, err)
	})
	f.compare()
}

func BenchmarkPostgresTaskPeek(b *testing.B) {
	for _, status := range []dedup.Status{dedup.StatusDone, dedup.StatusUnfinished} {
		b.Run(string(status), func(b *testing.B) {
			f := withTasks(b, 1000, status == dedup.StatusDone)
			f.mostCallers = 1
			f.add("SELECT", func(ctx context.Context, _ string) error {
				var result []byte
				err := f.pool.QueryRow(ctx, `SELECT result, state, locked_until > now(), `+stepsOfRow+` FROM tasks WHERE key = $1`, f.anyKey()).
					Scan(&result, new(string), new(bool), new([]string))
				if err != nil || result == nil {
					return err
				}
				return json.Unmarshal(result, new(string))
			})
			f.add("Task.Peek", func(ctx context.Context, _ string) error {
				p, err := f.task.Peek(ctx, f.anyKey())
				return expect(p.Status == status, err)
			})
			f.compare()
		})
	}
}

// BenchmarkPostgresBacklog gives its figures for each task of a backlog. Each turn goes once through all of it.
func BenchmarkPostgresBacklog(b *testing.B) {
	for _, count := range []int{100, 1000} {
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			f := withTasks(b, count, false)
			f.exec(`CREATE TABLE records_before AS TABLE dedup_records; CREATE TABLE tasks_before AS TABLE tasks; CREATE TABLE steps_before AS TABLE steps`)
			restore := func() {
				f.exec(`TRUNCATE dedup_records, tasks, steps;
					INSERT INTO dedup_records TABLE records_before; INSERT INTO tasks TABLE tasks_before; INSERT INTO steps TABLE steps_before`)
			}
			compare := func(name string, byHand, ours func(context.Context) error) {
				b.Run(name, func(b *testing.B) {
					turns := field{b: b, reset: restore, mostCallers: 1}
					turns.contenders = []contender{f.wholeBacklog(b, "by hand", byHand), f.wholeBacklog(b, "Task."+name, ours)}
					turns.compare()
				})
			}
			compare("Unfinished", f.listByHand, f.list)
			compare("Cancel", f.cancelByHand, f.cancel)
			time.Sleep(time.Second) // until the tasks are due
			compare("Resume", f.resumeByHand, f.resume)
		})
	}
}

func (f *backlogField) wholeBacklog(b *testing.B, name string, work func(context.Context) error) contender {
	return contender{name, func(int) figures {
		var before, after runtime.MemStats
		runtime.GC()
		cpuBefore := readCPU()
		runtime.ReadMemStats(&before)
		began := time.Now()
		must(b, work(b.Context()))
		elapsed := time.Since(began)
		runtime.ReadMemStats(&after)
		count := float64(len(f.keys))
		return figures{
			perSecond: count / elapsed.Seconds(),
			cpu:       readCPU().since(cpuBefore) / time.Duration(count),
			allocs:    float64(after.Mallocs-before.Mallocs) / count,
		}
	}}
}

func (f *backlogField) listByHand(ctx context.Context) error {
	var input []byte
	rows, _ := f.pool.Query(ctx, `SELECT key, input, attempts, locked_until > now(), `+stepsOfRow+` FROM tasks WHERE state = 'open'`)
	tag, err := pgx.ForEachRow(rows, []any{new(string), &input, new(int), new(bool), new([]string)}, func() error {
		return json.Unmarshal(input, new(payment))
	})
	return expect(int(tag.RowsAffected()) == len(f.keys), err)
}

func (f *backlogField) list(ctx context.Context) error {
	count := 0
	for _, err := range f.task.Unfinished(ctx) {
		if err != nil {
			return err
		}
		count++
	}
	return expect(count == len(f.keys), nil)
}

func (f *backlogField) cancelByHand(ctx context.Context) error {
	for _, key := range f.keys {
		tag, err := f.pool.Exec(ctx, `INSERT INTO tasks (key, state) VALUES ($1, 'cancelled')
			ON CONFLICT (key) DO UPDATE SET state = 'cancelled' WHERE tasks.state = 'open' AND tasks.locked_until <= now()`, key)
		if err == nil {
			err = f.pool.QueryRow(ctx, `SELECT `+stepsOfRow+` FROM tasks WHERE key = $1`, key).Scan(new([]string))
		}
		if err := expect(tag.RowsAffected() == 1, err); err != nil {
			return err
		}
	}
	return nil
}

func (f *backlogField) cancel(ctx context.Context) error {
	for _, key := range f.keys {
		steps, err := f.task.Cancel(ctx, key)
		if err := expect(len(steps) == 2, err); err != nil {
			return err
		}
	}
	return nil
}

func (f *backlogField) resumeByHand(ctx context.Context) error {
	errs := make([]error, resumers)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() {
			for errs[i] == nil {
				errs[i] = f.finishOneByHand(ctx)
			}
			if errors.Is(errs[i], pgx.ErrNoRows) {
				errs[i] = nil
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

func (f *backlogField) finishOneByHand(ctx context.Context) error {
	var (
		key   string
		input []byte
		done  []string
	)
	err := f.pool.QueryRow(ctx, `UPDATE tasks SET attempts = attempts + 1, locked_until = now() + interval '1 minute' WHERE key = (
		SELECT key FROM tasks WHERE state = 'open' AND locked_until <= now() ORDER BY locked_until LIMIT 1 FOR UPDATE SKIP LOCKED)
		RETURNING key, input, `+stepsOfRow).Scan(&key, &input, &done)
	if err == nil {
		err = json.Unmarshal(input, new(payment))
	}
	result := []byte(strconv.Quote(receipt))
	for i := len(done); i < taskSteps && err == nil; i++ {
		_, err = f.pool.Exec(ctx, `INSERT INTO steps VALUES ($1, $2, $3)`, key, strconv.Itoa(i), result)
	}
	if err == nil {
		_, err = f.pool.Exec(ctx, `UPDATE tasks SET state = 'done', result = $2 WHERE key = $1`, key, result)
	}
	return err
}

// resume looks often, since Resume takes up no task before its second look.
func (f *backlogField) resume(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var left atomic.Int64
	left.Store(int64(len(f.keys)))
	counting, err := dedup.NewTask(f.guard, "pay", func(work context.Context, in payment) (string, error) {
		if left.Add(-1) == 0 {
			stop() // Resume still waits for its attempts.
		}
		return f.pay(work, in)
	})
	if err != nil {
		return err
	}
	return counting.Resume(ctx, dedup.ResumeConfig{Every: 50 * time.Millisecond})
}
