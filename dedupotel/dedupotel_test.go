package dedupotel_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/dedupotel"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

var must = storetest.Must

func TestSpansAndMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		spans, metrics := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
		tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		observer, err := dedupotel.NewObserver(dedupotel.Options{TracerProvider: tracers, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics))})
		must(t, err)
		store := memory.New(memory.Options{})
		g := storetest.New(t, store, dedup.WithObserver(observer))
		ctx, request := tracers.Tracer("app").Start(t.Context(), "request")

		for range 3 {
			_, _ = g.Acquire(ctx, "SECRET")
		}
		_, _ = g.Once(ctx, "SECRET", func(context.Context) error { time.Sleep(time.Second); return errors.New("SECRET was declined") })
		_, _ = g.Once(ctx, "SECRET", func(ctx context.Context) error {
			_ = store.Close()
			<-ctx.Done()
			synctest.Wait()
			return nil
		})
		synctest.Wait()
		observer(ctx, dedup.Event{Op: dedup.OpRestore, Outcome: dedup.OutcomeDataLost, Backend: "memory", Start: time.Now()})
		deduphttp.Lock(g, deduphttp.Everyone, "SECRET", deduphttp.FailOpen(), deduphttp.Logger(slog.New(slog.DiscardHandler)))(http.NotFoundHandler()).
			ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/SECRET", nil))

		var got []string
		for _, span := range spans.Ended() {
			got = append(got, fmt.Sprint(span.Name(), " ", describe(attribute.NewSet(span.Attributes()...)), " ", span.EndTime().Sub(span.StartTime()), " ", span.Status().Code, span.Status().Description))
			if span.Parent().SpanID() != request.SpanContext().SpanID() || strings.Contains(fmt.Sprint(tracetest.SpanStubFromReadOnlySpan(span)), "SECRET") {
				t.Errorf("%s has another parent, or a secret", span.Name())
			}
		}
		if want := []string{
			"dedup.acquire acquire/ok 0s Unset",
			"dedup.acquire acquire/duplicate 0s Unset",
			"dedup.acquire acquire/duplicate 0s Unset",
			"dedup.do do/failed,error.type=failed 1s Error",
			"dedup.renew renew/lease_lost,error.type=lease_lost 27s Error",
			"dedup.do do/unrecorded,error.type=unrecorded 27s Error",
			"dedup.restore restore/data_lost,error.type=data_lost 0s Error",
			"dedup.acquire acquire/unavailable,error.type=unavailable 0s Error",
			"dedup.fail_open fail_open/unavailable,error.type=unavailable 0s Error",
		}; !slices.Equal(got, want) {
			t.Errorf("spans:\n%s", strings.Join(got, "\n"))
		}
		if got, want := collect(t, metrics), map[string]string{
			"dedup.operation.duration acquire/ok":                                     "1 in 0s",
			"dedup.operation.duration acquire/duplicate":                              "2 in 0s",
			"dedup.operation.duration acquire/unavailable,error.type=unavailable":     "1 in 0s",
			"dedup.operation.duration do/failed,error.type=failed":                    "1 in 1s",
			"dedup.operation.duration do/unrecorded,error.type=unrecorded":            "1 in 27s",
			"dedup.store.losses restore/data_lost,error.type=data_lost":               "1",
			"dedup.leases.lost renew/lease_lost,error.type=lease_lost":                "1",
			"dedup.results.unrecorded do/unrecorded,error.type=unrecorded":            "1",
			"dedup.requests.handled request/ok":                                       "1",
			"dedup.requests.failed_open fail_open/unavailable,error.type=unavailable": "1",
		}; !maps.Equal(got, want) {
			t.Errorf("metrics: %q", got)
		}
	})
}

func TestMetricsByRouteAndByConsumer(t *testing.T) {
	metrics := sdkmetric.NewManualReader()
	observer, err := dedupotel.NewObserver(dedupotel.Options{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics))})
	must(t, err)
	store := memory.New(memory.Options{})
	defer store.Close()
	g := storetest.New(t, store, dedup.WithObserver(observer))
	mux := http.NewServeMux()
	mux.Handle("/pay/{id}", deduphttp.Idempotency(g, deduphttp.Everyone)(http.NotFoundHandler()))
	for _, key := range []string{"SECRET", "SECRET", "", ""} {
		r := httptest.NewRequest(http.MethodPost, "/pay/SECRET", nil)
		r.Header.Set("Idempotency-Key", key)
		mux.ServeHTTP(httptest.NewRecorder(), r)
	}
	g.Observe(t.Context(), dedup.Event{Op: dedup.OpMessage, Outcome: dedup.OutcomeRefused, Consumer: "billing", Reason: "no-id"})

	got := collect(t, metrics)
	for series, want := range map[string]string{
		"dedup.requests.handled request/ok,dedup.route=/pay/{id}":                                                               "1",
		"dedup.requests.handled request/replayed,dedup.route=/pay/{id}":                                                         "1",
		"dedup.requests.handled request/refused,dedup.reason=missing-key,dedup.route=/pay/{id}":                                 "2",
		"dedup.operation.duration do/ok,dedup.route=/pay/{id}":                                                                  "1 in ",
		"dedup.operation.duration do/replayed,dedup.route=/pay/{id}":                                                            "1 in ",
		"dedup.messages.handled dedup.backend=memory,dedup.consumer=billing,dedup.operation=message/refused,dedup.reason=no-id": "1",
	} {
		if !strings.HasPrefix(got[series], want) {
			t.Errorf("%s is %q, want %q", series, got[series], want)
		}
		delete(got, series)
	}
	if len(got) > 0 {
		t.Errorf("there are more metrics: %q", got)
	}
}

// describe shortens the three attributes that everything has, and shows any other.
func describe(attributes attribute.Set) string {
	return strings.NewReplacer("dedup.backend=memory,dedup.operation=", "", ",dedup.outcome=", "/").Replace(attributes.Encoded(attribute.DefaultEncoder()))
}

func collect(t *testing.T, reader sdkmetric.Reader) map[string]string {
	var collected metricdata.ResourceMetrics
	must(t, reader.Collect(t.Context(), &collected))
	values := map[string]string{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Histogram[float64]:
			for _, point := range data.DataPoints {
				values[m.Name+" "+describe(point.Attributes)] = fmt.Sprint(point.Count, " in ", point.Sum, m.Unit)
			}
		case metricdata.Gauge[int64]:
			for _, point := range data.DataPoints {
				values[m.Name+" "+describe(point.Attributes)] = fmt.Sprint(point.Value)
			}
		case metricdata.Gauge[float64]:
			for _, point := range data.DataPoints {
				values[m.Name+" "+describe(point.Attributes)] = fmt.Sprint(point.Value, m.Unit)
			}
		case metricdata.Sum[int64]:
			for _, point := range data.DataPoints {
				values[m.Name+" "+describe(point.Attributes)] = fmt.Sprint(point.Value)
			}
		}
	}
	return values
}
