mod overlap;
mod scheduling;
mod toy;
mod windows;
