/* Formats a plugin's log call as NCCL would, and hands the line to logger.rs. */
#include <stdarg.h>
#include <stdio.h>

void plugin_loader_record(int level, unsigned long flags, const char *text);

void plugin_loader_log(int level, unsigned long flags, const char *file, int line,
                       const char *format, ...) {
  char text[1024];
  va_list arguments;
  (void)file;
  (void)line;
  va_start(arguments, format);
  if (vsnprintf(text, sizeof text, format, arguments) < 0) text[0] = 0;
  va_end(arguments);
  plugin_loader_record(level, flags, text);
}
