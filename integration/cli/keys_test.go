//go:build unix

package cli_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
	"github.com/dedup/dedup/mq"
)

func TestPartsNameTheKeysOfAdapters(t *testing.T) {
	t.Parallel()
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr + "?namespace=shop"
	g, runs := storetest.Open(t, url), 0
	handler := deduphttp.Idempotency(g, func(*http.Request) string { return "Doe, Ann" })(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { runs++ }))
	consumer, err := mq.New(g, func(context.Context, string) error { runs++; return nil }, mq.Config[string]{Name: "billing"})
	must(t, err)

	for _, c := range []struct {
		parts      []string
		text, json string // what inspect adds to "done"
		send       func()
	}{
		{[]string{"--part", "http", "--part", "Doe, Ann", "--part", "POST", "--part", "/pay", "--part=-1"}, "  HTTP status 200\n", `,"http_status":200`, func() {
			r := httptest.NewRequest(http.MethodPost, "/pay", nil)
			r.Header.Set("Idempotency-Key", `"-1"`)
			handler.ServeHTTP(httptest.NewRecorder(), r)
		}},
		{[]string{"--part", "mq", "--part", "billing", "--part", "", "--part", `a\,b`}, "", "", func() {
			consumer.Process(t.Context(), mq.Delivery[string]{ID: `a\,b`})
		}},
	} {
		command := func(args ...string) *cmdtest.Program { return cmdtest.Start(t, url, slices.Concat(args, c.parts)...) }
		runs = 0
		command("forget").Want(0, "absent\n", "")
		c.send()
		command("inspect").Want(0, "done\n"+c.text, "")
		command("inspect", "--json").Want(0, `{"status":"done"`+c.json+"}\n", "")
		command("forget").Want(0, "forgotten\n", "")
		if c.send(); runs != 2 {
			t.Errorf("%q ran %d times", c.parts, runs)
		}
	}
	cmdtest.Start(t, "memory://", "inspect", "--key", "k").Want(0, "absent\n", "starts empty")
}

func TestInspectShowsStepsAndFinalErrors(t *testing.T) {
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr
	g := storetest.Open(t, url)
	_, _ = g.Once(t.Context(), "stuck", func(ctx context.Context) error {
		_, _ = dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) { return 7, nil })
		return storetest.ErrOf(dedup.Step(ctx, "mail\x1b[2J", func(context.Context, dedup.StepInfo) (int, error) { return 0, io.EOF }))
	}, dedup.Resumable())
	cmdtest.Start(t, url, "inspect", "--key=stuck").Want(0, "unfinished\n  done  \"charge\"\n  begun \"mail\\x1b[2J\"\n", "")
	cmdtest.Start(t, url, "inspect", "--key=stuck", "--json").Want(0,
		`{"status":"unfinished","steps":[{"name":"charge","status":"done"},{"name":"mail\u001b[2J","status":"begun"}]}`+"\n", "")
	cmdtest.Start(t, url, "forget", "--key=stuck").Want(0, "forgotten\n", "")
	cmdtest.Start(t, url, "inspect", "--key=stuck").Want(0, "absent\n", "")

	_, _ = g.Once(t.Context(), "declined", func(context.Context) error { return dedup.Final("card", io.EOF) })
	cmdtest.Start(t, url, "inspect", "--key=declined").Want(0, "done\n  final \"card\": \"EOF\"\n", "")
	cmdtest.StartScript(t, url, "declined", "echo ran").Want(0, "", "")
}

func TestWorkThatWasCutShortIsUnknownUntilItIsForgotten(t *testing.T) {
	t.Parallel()
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr + "?namespace=shop"
	_, _ = storetest.Open(t, url).Once(t.Context(), "order-42", func(ctx context.Context) error {
		call.WorkOf(ctx).Call.MarkUnknown()
		return io.EOF
	})
	cmdtest.Start(t, url, "inspect", "--key=order-42").Want(0, "unknown\n  its work was cut short, and may or may not have taken effect\n", "")
	cmdtest.Start(t, url, "inspect", "--key=shop:d:O_ixV8Qjju_lrkpm7Kgcaw", "--json").Want(0, `{"status":"unknown"}`+"\n", "")
	cmdtest.StartScript(t, url, "order-42", "echo ran").Want(70, "", "cut short")
	cmdtest.Start(t, url, "forget", "--key=order-42").Want(0, "forgotten\n", "")
	cmdtest.StartScript(t, url, "order-42", "echo ran").Want(0, "ran\n", "")
}

func TestAnOutcomeSealedUnderItsOwnKeyOpensOnlyWithThatKey(t *testing.T) {
	t.Parallel()
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr + "?namespace=shop"
	_, _ = storetest.Open(t, url).Once(t.Context(), "order-42", func(context.Context) error {
		return dedup.Final("card", io.EOF)
	}, dedup.CallOption(call.NewPrivate()))
	const stored = "--key=shop:d:O_ixV8Qjju_lrkpm7Kgcaw"
	cmdtest.Start(t, url, "inspect", "--key=order-42").Want(0, "done\n  final \"card\": \"EOF\"\n", "")
	cmdtest.Start(t, url, "inspect", stored).Want(0, encrypted+needsKey+orParts+"\n", "")
	cmdtest.Start(t, url, "forget", stored).Want(0, "forgotten\n", "")
}

func TestKeysAsALogPrintsThem(t *testing.T) {
	t.Parallel()
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr + "?namespace=shop"
	g, err := dedup.Open(t.Context(), url, dedup.WithEncryption(make([]byte, 32)))
	must(t, err)
	defer g.Close()
	const hash = ":O_ixV8Qjju_lrkpm7Kgcaw" // of order-42
	want := func(command, key string, code int, stdout, stderr string) {
		t.Helper()
		cmdtest.Start(t, url, command, "--key", key).Want(code, stdout, stderr)
	}
	_, _ = g.Once(t.Context(), "order-42", func(ctx context.Context) error {
		want("inspect", "shop:d"+hash, 0, "running\n", "")
		want("forget", "shop:d"+hash, 75, "", "in flight")
		return storetest.ErrOf(dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) { return 0, io.EOF }))
	}, dedup.Resumable())
	want("inspect", "shop:j"+hash, 0, "unfinished\n  begun \"charge\"\n", "")
	want("inspect", "shop:l"+hash, 0, "absent\n", "")
	must(t, storetest.ErrOf(g.Acquire(t.Context(), "order-42", dedup.TTL(time.Hour))))
	want("inspect", "shop:l"+hash, 0, "running\n", "")
	want("inspect", "other:d"+hash, 0, "absent\n", "namespace=shop")

	// The application's own key goes first.
	must(t, storetest.ErrOf(dedup.Do(t.Context(), g, "shop:d"+hash, func(context.Context) (int, error) { return 7, nil })))
	want("inspect", "shop:d"+hash, 0, encrypted+needsKey+"\n", "")
	for _, next := range []string{"unfinished\n  begun \"charge\"\n", "absent\n"} {
		want("forget", "shop:d"+hash, 0, "forgotten\n", "")
		want("inspect", "order-42", 0, next, "")
	}
}
