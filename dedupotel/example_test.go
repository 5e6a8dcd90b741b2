package dedupotel_test

import (
	"context"
	"fmt"
	"log"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/dedupotel"
)

func ExampleNewObserver() {
	spans := tracetest.NewInMemoryExporter()
	observer, err := dedupotel.NewObserver(dedupotel.Options{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans))})
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "memory://", dedup.WithObserver(observer))
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()

	for range 2 {
		_, _ = guard.Acquire(ctx, "sign-up:ann")
	}
	for _, span := range spans.GetSpans() {
		fmt.Println(span.Name, span.Attributes[1].Value.AsString())
	}
	// Output:
	// dedup.ping ok
	// dedup.acquire ok
	// dedup.acquire duplicate
}
