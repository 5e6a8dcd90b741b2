package bench

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

const taskSteps = 3

type payment struct {
	User  string
	Cents int64
	Note  string
}

const receipt = "ch_3PqR7sT2uV9wX4yZ1aB6cD8e"

// BenchmarkPostgresTask has a task of three steps beside a DBOS workflow of three, each with its default settings.
func BenchmarkPostgresTask(b *testing.B) {
	b.Run("direct", func(b *testing.B) { tasksOnPostgres(b, 0, "two books") })
	b.Run("5ms", func(b *testing.B) { tasksOnPostgres(b, 5*time.Millisecond, "two books") })
	b.Run("16KiB", func(b *testing.B) { tasksOnPostgres(b, 0, incompressible(16<<10)) })
}

func incompressible(size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(rand.Text())
	}
	return text.String()
}

func tasksOnPostgres(b *testing.B, delay time.Duration, note string) {
	url := testserver.PostgresAt(testserver.Away(b, testserver.StartPostgres(b, testserver.Options{}).Addr, delay))
	in := payment{User: "ann", Cents: 4200, Note: note}
	conn, err := pgx.Connect(b.Context(), url)
	must(b, err)
	defer conn.Close(context.Background())

	f := field{b: b, reset: func() {
		must(b, errOf(conn.Exec(b.Context(), `TRUNCATE dedup_records, dbos.workflow_status CASCADE`)))
	}}
	f.add("DBOS workflow", runWorkflow(b, url, in))
	f.add("Task.Do", doTask(b, storetest.Open(b, url), in))
	f.compare()
}

// doTask has Resume run beside the calls, as it would in a service.
func doTask(b *testing.B, g *dedup.Guard, in payment) call {
	task, err := dedup.NewTask(g, "pay", func(ctx context.Context, _ payment) (out string, err error) {
		for i := 0; i < taskSteps && err == nil; i++ {
			out, err = dedup.Step(ctx, strconv.Itoa(i), func(context.Context, dedup.StepInfo) (string, error) { return receipt, nil })
		}
		return out, err
	})
	must(b, err)
	go func() { _ = task.Resume(b.Context(), dedup.ResumeConfig{}) }() // It fails only once the Guard is closed.
	return func(ctx context.Context, key string) error {
		r, err := task.Do(ctx, key, in)
		return expect(r.Ran && r.Value == receipt, err)
	}
}

func workflow(ctx dbos.Context, _ payment) (out string, err error) {
	for i := 0; i < taskSteps && err == nil; i++ {
		out, err = dbos.RunAsStep(ctx, func(context.Context) (string, error) { return receipt, nil }, dbos.WithStepName(strconv.Itoa(i)))
	}
	return out, err
}

func runWorkflow(b *testing.B, url string, in payment) call {
	engine, err := dbos.NewContext(context.Background(), dbos.Config{AppName: "bench", DatabaseURL: url, Logger: slog.New(slog.DiscardHandler)})
	must(b, err)
	dbos.RegisterWorkflow(engine, workflow)
	must(b, dbos.Launch(engine))
	b.Cleanup(func() { must(b, dbos.Shutdown(engine, 5*time.Second)) })
	return func(_ context.Context, key string) error {
		handle, err := dbos.RunWorkflow(engine, workflow, in, dbos.WithWorkflowID(key))
		if err != nil {
			return err
		}
		out, err := handle.GetResult()
		return expect(out == receipt, err)
	}
}
