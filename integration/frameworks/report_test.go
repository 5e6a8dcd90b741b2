package frameworks

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/dedupgin"
	"github.com/dedup/dedup/middleware/deduphttp"
)

type reports chan deduphttp.Report

func newReports() reports { return make(reports, 10) }

func (r reports) option() deduphttp.Option {
	return deduphttp.ReportOnly(func(_ context.Context, report deduphttp.Report) { r <- report })
}

func (r reports) want(t *testing.T, would string) deduphttp.Report {
	t.Helper()
	select {
	case report := <-r:
		if report.Would != would {
			t.Errorf("the report is %+v, want %s", report, would)
		}
		return report
	case <-time.After(watchdog):
		t.Fatalf("there is no report, want %s", would)
		panic("unreachable")
	}
}

func reading(h handler) handler {
	return func(c call) error {
		c.Body()
		return h(c)
	}
}

// did words what a real mode has done, as a report would.
func (a answer) did() string {
	switch refusal := a.header.Get("Dedup-Refusal"); {
	case refusal != "":
		return strings.TrimPrefix(refusal, "urn:dedup:")
	case a.isReplay():
		return "replay"
	default:
		return "run"
	}
}

func TestReportOnlyChangesNoAnswerAndSaysWhatTheModeDoes(t *testing.T) {
	withReport := func(m mode, r reports) mode {
		m.options = append([]deduphttp.IdempotencyOption{r.option()}, m.options...)
		m.lockOptions = append([]deduphttp.LockOption{r.option()}, m.lockOptions...)
		return m
	}
	order := request{body: "item=tea", header: header{"Content-Type": typeForm}}
	onEach(t, all, func(t *testing.T, f framework) {
		for name, m := range map[string]mode{"Idempotency": idempotency(quiet), "Lock": lock(), "Webhook": webhook(call.Body)} {
			for _, o := range outcomes {
				t.Run(name+"/"+o.name, func(t *testing.T) {
					r := newReports()
					bare := f.start(t, &app{handle: reading(o.handle)})
					watched := f.start(t, &app{modes: []mode{withReport(m, r)}, handle: reading(o.handle)})
					enforced := f.start(t, &app{modes: []mode{m}, handle: reading(o.handle)})
					for range 2 {
						got := watched.send(order)
						got.wantSame(t, "the answer under ReportOnly", bare.send(order))
						report := r.want(t, enforced.send(order).did())
						if o.kept && report.Status != got.status {
							t.Errorf("the report is %+v, and the client got %v", report, got)
						}
					}
				})
			}
		}
	})
}

func TestReportOnlyComparesBodies(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		r := newReports()
		c := f.start(t, &app{
			modes:  []mode{idempotency(r.option(), deduphttp.MaxBody(100))},
			handle: func(c call) error { return c.JSON(http.StatusCreated, len(c.Body())) },
		})
		c.send(request{body: "tea"}).wantBody(t, "3")
		if report := r.want(t, "run"); report.Path != "/orders" || strings.Contains(report.Pattern, "orders") {
			t.Errorf("the report is %+v", report)
		}
		c.send(request{body: "tea", chunked: true}).wantBody(t, "3")
		r.want(t, "replay")
		c.send(request{body: "coffee"}).wantBody(t, "6")
		r.want(t, "mismatch")
		c.send(request{body: strings.Repeat("x", 100_000), chunked: true}).wantBody(t, "100000")
		r.want(t, "body-too-large")
	})
}

// A real mode has Fiber read a stream to its end first, and a mode that only reports must not.
func TestReportOnlyLetsAFiberStreamGoOutAsItIsWritten(t *testing.T) {
	r := newReports()
	isWritten := make(chan struct{})
	c := fiberFramework.start(t, &app{modes: []mode{idempotency(r.option())}, handle: func(c call) error {
		return c.(fiberCall).c.SendStream(readerFunc(func([]byte) (int, error) {
			<-isWritten
			return 0, io.EOF
		}))
	}})
	go func() {
		defer close(isWritten)
		r.want(t, "run")
	}()
	c.post().want(t, http.StatusOK)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestReportOnlyTellsOfAResponseThatCouldNotBeReplayed(t *testing.T) {
	wantNoResponse := func(t *testing.T, c *client, r reports) {
		for _, would := range []string{"run", "no-response"} {
			c.post()
			r.want(t, would)
		}
	}
	t.Run("too large", func(t *testing.T) {
		onEach(t, all, func(t *testing.T, f framework) {
			r := newReports()
			large := func(c call) error { return c.JSON(http.StatusOK, strings.Repeat("x", dedup.MaxResult)) }
			wantNoResponse(t, f.start(t, &app{modes: []mode{idempotency(r.option())}, handle: reading(large)}), r)
		})
	})
	t.Run("hijacked", func(t *testing.T) {
		// Echo does not tell of a Hijack, and to wrap its writer could change what outer middleware finds there.
		onEach(t, []framework{chiFramework, ginFramework}, func(t *testing.T, f framework) {
			r := newReports()
			wantNoResponse(t, f.start(t, &app{modes: []mode{idempotency(r.option())}, handle: func(c call) error {
				conn, _, err := http.NewResponseController(c.(interface{ Writer() http.ResponseWriter }).Writer()).Hijack()
				if err != nil {
					return err
				}
				defer conn.Close()
				_, err = io.WriteString(conn, "HTTP/1.0 201 Created\r\n\r\n")
				return err
			}}), r)
		})
	})
	t.Run("recovered inside", func(t *testing.T) {
		r := newReports()
		watch := dedupgin.Idempotency(deduptest.New(t).Guard, dedupgin.Everyone, r.option())
		wantNoResponse(t, startGinChain(t, gin.New(), watch, gin.RecoveryWithWriter(nil), func(*gin.Context) { panic("bug") }), r)
	})
}
