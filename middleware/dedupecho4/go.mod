module github.com/dedup/dedup/middleware/dedupecho4

go 1.26.0

require (
	github.com/labstack/echo/v4 v4.16.6
	github.com/dedup/dedup v0.0.0-20270102153236-db96bd87607a
)

require (
	github.com/felixge/httpsnoop v1.1.0 // indirect
	github.com/labstack/gommon v0.5.0 // indirect
	github.com/mattn/go-colorable v0.1.15 // indirect
	github.com/mattn/go-isatty v0.0.22 // indirect
	github.com/valyala/bytebufferpool v1.0.0 // indirect
	github.com/valyala/fasttemplate v1.2.2 // indirect
	golang.org/x/crypto v0.59.0 // indirect
	golang.org/x/net v0.62.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)

// This holds only in the checkout. A user gets the commit that is required above, or a later one.
replace github.com/dedup/dedup => ../..
